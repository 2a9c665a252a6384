"""`--halt`, in GNU parallel's spelling."""

import re

from bagflow.errors import InputError
from bagflow_common.units import shorten
from bagflow_proto.v1.bag_pb2 import BagSpec, Halt

_SHORT_FORMS = {"0": "never", "1": "soon,fail=1", "2": "now,fail=1", "-1": "soon,success=1", "-2": "now,success=1"}
_COUNTED = {"fail": Halt.COUNTED_FAILURES, "success": Halt.COUNTED_SUCCESSES, "done": Halt.COUNTED_BOTH}
_CONDITION = re.compile(r"(now|soon)[,=](fail|success|done)[,=]([0-9]{1,9})(%?)")


def set_halt(spec: BagSpec, given: str | int | None) -> None:
    """Raises InputError."""
    if given is None:
        return
    text = _SHORT_FORMS.get(str(given), str(given))
    if spec.max_fails or spec.max_fails_percent:
        raise InputError("--max-fails N means --halt soon,fail=N; give only one")
    spec.halt.SetInParent()
    if text == "never":
        return
    match = _CONDITION.fullmatch(f"soon,fail={text}" if re.fullmatch("[0-9]+%", text) else text)
    if not match or int(match[3]) < 1 or (match[4] and int(match[3]) > 100):
        raise InputError(
            "--halt is never, or now or soon followed by fail, success or done with a number from 1 or a percentage, "
            f"such as now,fail=1 or soon,success=10%; not {shorten(text)}"
        )
    spec.halt.stops_running, spec.halt.counted = match[1] == "now", _COUNTED[match[2]]
    if match[4]:
        spec.max_fails_percent = int(match[3])
    else:
        spec.max_fails = int(match[3])
