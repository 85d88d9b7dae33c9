import io
import tracemalloc

import numpy as np
import pytest
from typer.testing import CliRunner

from jaxattn import fp8_dtype
from jaxattn.tools.bench.listed import path as suite_path
from jaxattn.tools.cli import app
from jaxattn.tools.tuning import shapes

CLEAN = "M,N,K\n16,2880,4096\n1,128,64\n"
PROBLEMS = ["gemm m=16 n=2880 k=4096 dtype=bfloat16", "gemm m=1 n=128 k=64 dtype=bfloat16"]


@pytest.fixture
def listed(tmp_path):
    def run(content, *options):
        (tmp_path / "shapes.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return CliRunner().invoke(app, ["tune", str(tmp_path / "shapes.csv"), "--dry-run", *options])

    return run


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.encode("utf-8-sig"),
        f"```csv\n{CLEAN}```\n",
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.lower().replace(",", " , "),
        CLEAN.replace("\n", ",\n\n,,,\n"),
        "Our shapes, März\n\n# M,N,K\n".encode("cp1252") + CLEAN.encode() + CLEAN.encode(),
        'name,K,N,M\n"up, gate","4096", "2880",16.0\ndown,64,128,1',
        "M,N,K,\n1.6e+01,2.880E3,4096,a note\n1,128,64\n",
    ],
)
def test_the_same_file_saved_in_other_ways(listed, content):
    assert listed(content).stdout.splitlines() == PROBLEMS


def test_a_file_as_numpy_saves_it(listed):
    np.savetxt(file := io.StringIO(), [[16, 2880, 4096, 1], [1, 128, 64, 0]], delimiter=",", header="M,N,K,bias")
    assert listed(file.getvalue()).stdout.splitlines() == [f"{PROBLEMS[0]} epilogue=bias", PROBLEMS[1]]


def attention(listed, options, q_len=64):
    return listed(f"q_len,q_heads,head_dim,options\n{q_len},2,16,{options}\n")


@pytest.mark.parametrize("off", ["0", "no", "false", "0.0"])
def test_options_can_be_turned_off(listed, off):
    options = " ".join(f"{name}={off}" for name in ("bias", "mask", "fp8", "sinks", "latent", "softcap", "dropout"))
    assert attention(listed, options).stdout == attention(listed, "").stdout != ""
    assert listed(f"M,N,K,activation,scaling\n16,2880,4096,{off},{off}\n").stdout.splitlines() == PROBLEMS[:1]


@pytest.mark.parametrize(
    ("options", "field"),
    [("bias=1", "bias_itemsize=2"), ("mask=yes", "mask=True"), ("fp8=true", "key_group=16"), ("window=0", "lower=0")],
)
def test_options_can_be_turned_on(listed, options, field):
    assert field in attention(listed, options).stdout.split()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("segments=0..64", "segments must be a rising range from 1"),
        ("lengths=64", "lengths must be a rising range"),
        ("lengths=9..1", "lengths must be a rising range"),
        ("lengths=1..65", "lengths must end within the 64 keys"),
        ("varlen", "varlen must be a rising range"),
        ("varlen=65..99", "varlen must start within the 64 tokens"),
        ("varlen=8 bias", "bias cannot go with varlen"),
        ("window", "window must be a whole number"),
        ("softcap=high", "softcap must be a positive number"),
        ("dropout=2", "dropout_rate must"),
        ("bias=maybe", "bias must be true or false"),
        ("bias=", "the option bias has no value"),
        ("bias bias=0", "the option bias is given twice"),
    ],
)
def test_a_bad_option_is_named_with_its_line(listed, options, message):
    result = attention(listed, options)
    assert result.exit_code == 2 and f"line 2: {message}" in result.stderr


@pytest.mark.parametrize("options", ["mask", "bias segments=1..4", "page=1 fp8"])
def test_a_dry_run_makes_no_array(listed, options):
    attention(listed, options)  # Imports are not counted.
    tracemalloc.start()
    result = attention(listed, options, q_len=2**25)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.exit_code == 0 and f"kv_size={2**25}" in result.stdout and peak < 2**25


def test_copies_of_a_row_are_traced_once(listed, monkeypatch):
    traced, jobs = [], shapes.jobs
    monkeypatch.setattr(shapes, "jobs", lambda call: traced.append(call) or jobs(call))
    result = listed("name,M,N,K\n" + "".join(f"layer {i},16,2880,4096\n" for i in range(2000)) + "x,16.0,2880,4096\n")
    assert result.stdout.splitlines() == PROBLEMS[:1] and len(traced) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: "M,N,K," + ",".join(map(str, range(59_997))), "60,000 columns, and the limit is 16,384"),
        (lambda: "M,N,K\n" + "1,2,3\n" * 10**6, "1,000,001 lines, and the limit for a shape file is 100,000"),
        (lambda: "N,K\n" + "".join(f"{n},8\n" for n in range(1, 2001)), "26,000 shapes, and the limit"),
    ],
    ids=["columns", "lines", "shapes"],
)
def test_limits(listed, content, message):
    result = listed(content())
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize("header", ["M,N,K,{0}", "M,N,K,{0},{0}"])
def test_a_terminal_escape_is_shown_as_text(listed, header):
    result = listed(header.format("\x1b]0;title\x07") + "\n1,2,3\n")
    assert r"\x1b]0;title\x07" in result.stderr and "\x1b" not in result.output


@pytest.mark.parametrize(("name", "epilogue"), [("GeGLU", "swiglu"), ("relu2", "activation")])
def test_every_named_activation_is_read(listed, name, epilogue):
    assert listed(f"M,N,K,activation\n16,2880,4096,{name}\n").stdout == f"{PROBLEMS[0]} epilogue={epilogue}\n"


def test_aiter_weights_that_are_not_quantised(listed):
    content = "M,N,K,q_dtype_w\n16,2880,4096,torch.bfloat16\n"
    assert listed(content).stdout.splitlines() == PROBLEMS[:1]
    assert "line 2: bfloat16 weights have no scaling" in listed(content, "--set=scaling=block").stderr


def test_aiter_files(listed):
    header = "M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle\n"
    result = listed(header + "1,64,32,True,torch.float16,torch.float32,False,False\n")
    assert result.stdout == "gemm m=1 n=64 k=32 dtype=float16 out_dtype=float32 epilogue=bias\n"
    assert "scaleab, bpreshuffle" in result.stderr
    result = listed("M,N,K,q_dtype_w\n1,64,32,torch.int8\n2,64,32,torch.float8_e4m3fnuz\n")
    assert result.stdout == f"gemm m=2 n=64 k=32 dtype={fp8_dtype()} transpose_b=True b_scales=column\n"
    assert "line 2: there are no int8 kernels" in result.stderr and result.exit_code == 1


@pytest.mark.parametrize("cell", ["#N/A", "#VALUE!", "#DIV/0!", "#NAME?"])
def test_a_spreadsheet_error_is_no_comment(listed, cell):
    result = listed(f"M,N,K\n#1,64,32\n{cell},64,32\n")
    assert result.exit_code == 2 and "line 3" in result.stderr


def test_columns_can_be_added(listed):
    assert len(listed("model,N,K\nx,64,32\n").stdout.splitlines()) == 13
    result = listed("N,K\n256,256\n", "--set", "M=1,16", "--set", "scaling=block", "--set=activation=swiglu")
    tail = f"n=256 k=256 dtype={fp8_dtype()} transpose_b=True epilogue=swiglu b_scales=block"
    assert result.stdout.splitlines() == [f"gemm m=1 {tail}", f"gemm m=16 {tail}"]


@pytest.mark.parametrize(
    ("content", "ops"),
    [
        ("M,N,K,grad\n8,16,32,1\n", ["gemm"] * 3),
        ("q_len,q_heads,head_dim,causal,options,grad\n64,2,16,1,window=7 sinks,1\n", ["attention", "attention_grad"]),
        ("tokens,heads,head_dim\n8,2,16\n", ["rope"]),
        ("rows,columns,block\n8,256,row\n", ["quantize"]),
        ("new_tokens,kv_heads,head_dim,fp8\n8,2,16,yes\n", ["write_pages"]),
        ("tokens,q_heads,head_dim,quantize\n8,2,16,true\n", ["qk_norm_rope_quant"]),
    ],
)
def test_columns_choose_the_op(listed, content, ops):
    assert [line.split()[0] for line in listed(content).stdout.splitlines()] == ops


def test_the_benchmark_shapes_are_a_shape_file(listed):
    content = suite_path("gemm").read_text()
    assert len(listed(content, "--set=m=1").stdout.splitlines()) == 36


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", [], "line 1: neither this line nor any below is a header"),
        ("\n1,2,3\n", [], "line 2: neither this line"),
        ("M,N,K\n", [], "line 1: there are no rows"),
        ("M,N,K,n\n1,2,3,4\n", [], "line 1: there are two columns named n"),
        ("M,N,K\n\n1,2\n", [], "line 3: k must be a positive whole number"),
        ("M,N,K\n1,2,4,096\n", [], "line 2: there are 4 cells"),
        ("M;N;K\n1;2;4.000\n", [], "line 2: k must be a positive whole number, in digits alone, got '4.000'"),
        ("model,M,N,K\nx,1,2,3\nTotal,1,2,3\n", [], "line 3: this is a row of totals"),
        ("M,N,K\n1,1.29E+05,3\n", [], "line 2: n must be"),
        ("M,N,K\n1.65e+01,2,3\n", [], "line 2: m must be"),
        ("M,N,K\n0,2,3\n", [], "line 2: m must be"),
        ('M,N,K\n1,2,"3\n', [], "line 2: unexpected end of data"),
        ("M,N,K,dtype\n1,2,3,bf61\n", [], "line 2: dtype must be"),
        ("M,N,K,bias\n1,2,3,maybe\n", [], "line 2: bias must be true or false"),
        ("M,N,K,activation\n1,3,3,swiglu\n", [], 'line 2: activation="swiglu" needs b to have an even N'),
        ("q_len,q_heads,kv_heads,head_dim\n8,3,2,16\n", [], "line 2: "),
        (CLEAN, ["--set=m=4"], "--set can add these columns"),
        (CLEAN, ["--set=colour=red"], "got colour"),
        (CLEAN, ["--set=dtype"], "--set takes each column once"),
    ],
)
def test_errors_name_the_line(listed, content, options, message):
    result = listed(content, *options)
    assert result.exit_code == 2 and message in result.stderr
