"""Runs profile.py, with this script's arguments, on the published geni-lib.

That release is Python 2 in two places, which are mended here as it loads.
"""

import importlib.util
import re
import runpy
import sys
from pathlib import Path

import geni
from geni.rspec.pg import Request

spec = importlib.util.find_spec("geni.portal")
geni.portal = sys.modules["geni.portal"] = importlib.util.module_from_spec(spec)
source = re.sub(r"^( +)print (.*)$", r"\1print(\2)", Path(spec.origin).read_text(), flags=re.MULTILINE)
exec(compile(source, spec.origin, "exec"), vars(geni.portal))
Request.writeXML = lambda request, _path: print(request.toXMLString(True, True))

runpy.run_path(str(Path(__file__).parents[2] / "profile.py"), run_name="__main__")
