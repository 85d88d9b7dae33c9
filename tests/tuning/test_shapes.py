from importlib import resources

import pytest
from typer.testing import CliRunner

from jaxattn import fp8_dtype
from jaxattn.tools.cli import app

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
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.lower().replace(",", " , "),
        CLEAN.replace("\n", ",\n\n,,,\n"),
        "Our shapes, März\n\n# M,N,K\n".encode("cp1252") + CLEAN.encode() + CLEAN.encode(),
        'name,K,N,M\n"up, gate","4096", "2880",16.0\ndown,64,128,1',
    ],
)
def test_the_same_file_saved_in_other_ways(listed, content):
    assert listed(content).stdout.splitlines() == PROBLEMS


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
        ("tokens,q_heads,head_dim,quantize\n8,2,16,true\n", ["qk_norm_rope_quant"]),
    ],
)
def test_columns_choose_the_op(listed, content, ops):
    assert [line.split()[0] for line in listed(content).stdout.splitlines()] == ops


def test_the_benchmark_shapes_are_a_shape_file(listed):
    content = resources.files("jaxattn.tools.bench").joinpath("gemm_shapes.csv").read_text()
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
