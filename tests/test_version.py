import tomllib
from pathlib import Path

import jaxattn
from jaxattn import version


def test_pip_is_given_the_bounds_that_ci_and_doctor_read():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    oldest, newest = (".".join(map(str, bound)) for bound in (version.OLDEST_JAX, version.NEWEST_JAX))
    assert {f"{name}>={oldest},<={newest}" for name in ("jax", "jaxlib")} <= set(project["dependencies"])
    assert jaxattn.__version__ == version.VERSION
