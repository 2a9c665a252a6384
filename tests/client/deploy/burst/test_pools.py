"""Files of pools."""

import pytest

from bagflow.deploy.burst.pools import read_pools
from bagflow.errors import InputError


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[pool]\nprovider = "ray"', "start each pool"),
        ('[[pool]]\nprovider = "aws"', "'aws' is no provider"),
        ('[[pool]]\nprovider = "ray"', "needs a limit"),
        ('[[pool]]\nprovider = "ray"\nlimt = 1', "did you mean limit"),
        ('[[pool]]\nprovider = "ray"\nlimit = 1\nsbatch = "-p a"', "only for slurm"),
        ('[[pool]]\nprovider = "slurm"\nlimit = 1\nsbatch = "-N4"', "leave out -N4"),
        ('[[pool]]\nprovider = "slurm"\nlimit = 1\nsbatch = "--array=1-9"', "leave out --array"),
        ('[[pool]]\nprovider = "ray"\nlimit = 1\n' * 2, "its own name"),
    ],
)
def test_bad_pools_name_the_cause(tmp_path, text, cause):
    (path := tmp_path / "pools.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_pools(path)
