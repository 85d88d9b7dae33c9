import functools
import json
import os
import sys
import threading
import warnings

import jax
import jax.numpy as jnp
import pytest

from jaxattn import HopperGemm, PortableGemm, explain, gemm
from jaxattn.configs import table_file, tables
from jaxattn.configs.architectures import architecture
from jaxattn.configs.gemm.problem import GemmProblem
from jaxattn.lowering.gemm.primitive import REGISTRY
from jaxattn.lowering.runtime import target

SETUP = {"card": "a card"}
CHIP = architecture("gfx942")

# As the first release wrote it. Every later one must read it.
FIRST_FORMAT = """{
 "format": 1,
 "setups": {"1": {"card": "AMD Instinct MI300X", "jax": "0.11.2", "triton": "3.9.0"}},
 "arch": "gfx942",
 "units": 304,
 "entries": [
{"op":"gemm","problem":{"m":16,"n":96,"k":64,"dtype":"bfloat16"},"use":"config","config":{"kernel":"PortableGemm",
"block_m":16,"block_n":16,"block_k":16,"warps":2,"stages":1,"splits":2,"slices":1,"waves_per_eu":3},"setup":"1"}
 ]
}"""


def entry(m, config, use="config", n=96, k=64):
    problem = {"m": m, "n": n, "k": k, "dtype": "bfloat16"}
    return {"op": "gemm", "problem": problem, "use": use, "config": table_file.config_fields(config)}


def save(folder, *entries, arch=CHIP):
    table_file.save(folder / table_file.file_name(arch), arch, SETUP, entries)


def chosen(m, n=96, k=64, arch="gfx942", **options):
    arrays = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((m, k), (k, n)))
    return explain(functools.partial(gemm, **options), *arrays, arch=arch)[0]


def test_the_first_format_opens(folder):
    (folder / "gfx942-304.json").write_text(FIRST_FORMAT, encoding="utf-8-sig", newline="\r\n")
    assert chosen(16).config == PortableGemm(16, 16, 16, 2, 1, 2, 1, 3)


def test_buckets(folder):
    save(folder, *(entry(m, PortableGemm(waves_per_eu=i)) for i, m in enumerate((16, 64, 128, 1024, 4096))))
    served = {1: 0, 16: 0, 17: 0, 32: 1, 64: 1, 65: 2, 200: 2, 512: 3, 1025: 3, 2048: 4, 70_000: 4}
    assert {m: chosen(m).config.waves_per_eu for m in served} == served
    assert chosen(40).reason == "your table, at m = 64"


def test_between_tuned_sizes_a_kernel_must_have_won_on_both_sides(folder):
    uses = {32: "xla", 64: "config", 128: "config", 256: "xla"}
    save(folder, *(entry(m, PortableGemm(waves_per_eu=i), use) for i, (m, use) in enumerate(uses.items())))
    assert [m for m in (32, 48, 64, 100, 128, 200, 256) if chosen(m).kernel != "xla"] == [64, 100, 128]
    assert chosen(48).reason == "your table, at m = 32: plain JAX is faster"
    assert chosen(48, implementation="triton").config.waves_per_eu == 1


def test_an_m_far_from_any_tuned_one_takes_the_rule(folder):
    save(folder, entry(512, PortableGemm()))
    assert [chosen(m).source for m in (255, 256, 1023, 1024)] == ["rule", "tuned", "tuned", "rule"]


def test_order_of_precedence(folder):
    def ask(**options):
        return chosen(16, 2048, 2048, "sm90", **options)

    arch = target.local_gpu() if getattr(target.local_gpu(), "name", "") == "sm90" else architecture("sm90")
    if arch.units == 132:
        assert ask().reason.startswith("the shipped table")
    save(folder, entry(16, HopperGemm(64, 80), "xla", 2048, 2048), arch=arch)
    assert (ask().kernel, ask().source) == ("xla", "tuned")
    assert ask(implementation="triton").config == HopperGemm(64, 80)
    assert ask(config=PortableGemm()).source == "forced"


def test_a_shipped_entry_for_few_rows_lends_its_kernel_and_not_its_height(monkeypatch):
    monkeypatch.setattr(target, "local_gpu", lambda: None)
    choices = [chosen(m, 5120, 2048, "sm90") for m in (8, 16, 24)]
    assert [(x.source, x.kernel) for x in choices] == [("tuned", "gemm_serving_sm90")] * 3
    assert [x.config.block_m for x in choices] == [8, 16, 32]


def test_a_jitted_function_sees_a_new_table(folder):
    jitted, arrays = jax.jit(gemm), [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((8, 64), (64, 96))]
    assert explain(jitted, *arrays, arch="gfx942")[0].source == "rule"
    save(folder, entry(8, PortableGemm()))
    target.retrace()
    assert explain(jitted, *arrays, arch="gfx942")[0].source == "tuned"


@pytest.mark.parametrize(
    "change",
    [{"block_m": 17}, {"block_m": "64"}, {"kernel": "Gone"}, {"kernel": "RopeConfig"}, {"retired": 1}],
    ids=str,
)
def test_an_illegal_entry_is_skipped_with_one_warning(folder, change):
    bad = entry(64, PortableGemm())
    save(folder, {**bad, "config": bad["config"] | change}, entry(128, PortableGemm(32)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [chosen(m).config for m in (64, 100, 64)] == [PortableGemm(32)] * 3
    [warning] = caught
    assert "gfx942-304.json" in str(warning.message) and "no longer legal" in str(warning.message)


@pytest.mark.parametrize(
    "text", ["", FIRST_FORMAT[:200], "[]", '{"format": 1}', '{"format": 1, "entries": [3]}', '{"format": 2}', "\xff\0"]
)
def test_a_damaged_table_is_named_and_left_alone(folder, text):
    path = folder / "gfx942-304.json"
    path.write_text(text, encoding="latin-1")
    for action in (lambda: chosen(16), lambda: save(folder, entry(1, PortableGemm()))):
        with pytest.raises(ValueError, match=f"the tuned table {path}"):
            action()
    assert path.read_text(encoding="latin-1") == text


def test_a_table_of_another_architecture_is_refused(folder):
    path, arch = folder / "sm90-132.json", architecture("sm90")
    path.write_text(FIRST_FORMAT)
    with target.assume("sm90", 132):
        for action in (lambda: chosen(16, arch=None), lambda: save(folder, entry(1, PortableGemm()), arch=arch)):
            with pytest.raises(ValueError, match=f"{path} was measured on 'gfx942', and its name says 'sm90'"):
                action()
    assert path.read_text() == FIRST_FORMAT


def test_a_table_can_be_lent_to_a_card_with_fewer_units(folder):
    (folder / "gfx942-228.json").write_text(FIRST_FORMAT)
    with target.assume("gfx942", 228):
        assert chosen(16, arch=None).source == "tuned"


def test_saving_follows_a_link_and_keeps_the_mode(folder, tmp_path):
    shared, link = tmp_path / "team.json", folder / "gfx942-304.json"
    shared.write_text(FIRST_FORMAT)
    shared.chmod(0o660)
    link.symlink_to("../team.json")
    save(folder, entry(512, PortableGemm()))
    assert [each["problem"]["m"] for each in json.loads(shared.read_text())["entries"]] == [16, 512]
    assert link.is_symlink() and shared.stat().st_mode & 0o777 == 0o660 and list(folder.iterdir()) == [link]
    assert chosen(512).source == "tuned"


@pytest.mark.parametrize(
    ("platform", "variables", "expected"),
    [
        ("linux", {}, "/home/ada/.config/jaxattn"),
        ("linux", {"XDG_CONFIG_HOME": "/xdg"}, "/xdg/jaxattn"),
        ("darwin", {"XDG_CONFIG_HOME": "/xdg"}, "/home/ada/Library/Application Support/jaxattn"),
        ("win32", {"APPDATA": "/roaming"}, "/roaming/jaxattn"),
        ("win32", {}, "/home/ada/jaxattn"),
    ],
)
def test_the_default_folder_never_moves(platform, variables, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {"HOME": "/home/ada", **variables})
        patch.setattr(sys, "platform", platform)
        found = tables._default_folder.__wrapped__()
    assert str(found) == expected


def test_the_folder_must_be_one(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("JAXATTN_CONFIG_DIR", str(folder / "file"))
    with pytest.raises(ValueError, match="JAXATTN_CONFIG_DIR must be a folder"):
        chosen(16)


def test_a_rewrite_keeps_what_it_does_not_understand(folder):
    path, table = folder / "gfx942-304.json", json.loads(FIRST_FORMAT)
    table["note"] = "é"
    table["entries"] += [{"op": "future", "problem": [1], "x": {}}, {}, entry(8, PortableGemm()) | {"later": True}]
    path.write_text(json.dumps(table))
    save(folder, entry(32, PortableGemm()))
    after = json.loads(path.read_text())
    assert after["note"] == "é" and after["setups"] == table["setups"] | {"2": SETUP}
    assert all(each in after["entries"] for each in table["entries"]) and len(after["entries"]) == 5
    assert sum(line.startswith("{") for line in path.read_text().splitlines()[1:]) == 5


def test_writers_at_once_lose_nothing(folder):
    def write(first):
        for m in range(first, first + 10):
            save(folder, entry(m, PortableGemm()))

    threads = [threading.Thread(target=write, args=(first,)) for first in (1, 11, 21)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [each["problem"]["m"] for each in table_file.read(folder / "gfx942-304.json")["entries"]] == [*range(1, 31)]


def test_every_shipped_entry_is_legal():
    arch = architecture("sm90")
    shipped = table_file.read(tables.SHIPPED / table_file.file_name(arch))["entries"]
    assert len({(each["problem"]["n"], each["problem"]["k"]) for each in shipped}) == 36
    for each in shipped:
        config = tables.stored_config(each, REGISTRY, GemmProblem(**each["problem"]), arch)
        assert table_file.config_fields(config) == table_file.config_fields(type(config)()) | each["config"]
