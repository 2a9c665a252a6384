"""What an agent remembers of its mesh, in its state directory. `bagflow down` writes this too."""

import contextlib
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from bagflow_common.settings import OVERLAYS


@dataclass(frozen=True, slots=True)
class KnownMesh:
    """What a restarted agent needs to find its mesh again. It is only a hint, so losing it is no error."""

    seeds: list[str] = field(default_factory=list)
    addresses: list[str] = field(default_factory=list)
    overlay: str | None = None
    # No other agent has ever seen this directory's bags, so there is no keeper to wait for.
    is_solitary: bool = False

    @classmethod
    def load(cls, state_dir: Path, join: list[str]) -> "KnownMesh":
        """An agent that is told to join elsewhere forgets its old peers, or it would merge two meshes."""
        import msgspec  # temporary agents never need it

        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            known = msgspec.json.decode((state_dir / "mesh.json").read_bytes(), type=cls)
            if known.overlay in (None, *OVERLAYS) and (not join or set(join) & {*known.seeds, *known.addresses}):
                return replace(known, seeds=join or known.seeds)
        return cls(join)

    def save(self, state_dir: Path) -> None:
        with contextlib.suppress(OSError):
            draft = state_dir / "mesh.json.new"
            draft.write_text(json.dumps(asdict(self)))
            draft.replace(state_dir / "mesh.json")
