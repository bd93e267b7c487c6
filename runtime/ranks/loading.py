"""What every rank does first: it loads its share, and learns whether all the others have."""

from dataclasses import asdict, dataclass

from soar.runtime.artifact import Artifact
from soar.runtime.backends.cpu import CpuBackend
from soar.runtime.cache import soar_digest
from soar.runtime.errors import SoarError
from soar.runtime.options import EngineOptions
from soar.runtime.ranks.group import Group


@dataclass(frozen=True)
class _AmongRanks(EngineOptions):
    """The ranks on a machine share its memory."""

    neighbours: int = 1

    def pool_pages(self, page_bytes: int, share: int, free: int) -> int:
        return super().pool_pages(page_bytes, share // self.neighbours, free // self.neighbours)


def load_share(artifact: Artifact, group: Group, options: EngineOptions | None = None) -> CpuBackend:
    """Rank 0 gives the options. If any rank cannot load, all raise its error."""
    identities = group.exchange([artifact.manifest["checksum"], soar_digest()])
    for rank, identity in enumerate(identities):
        if identity != identities[0]:
            raise SoarError(f"Ranks 0 and {rank} differ in their artifact or their SOAR. Give every machine the same.")
    options = _AmongRanks(**group.tell(options and asdict(options)), neighbours=group.on_this_machine)
    try:
        backend = CpuBackend(artifact, options, group)
        outcome: int | str = backend.pages
    except SoarError as error:
        outcome = str(error)
    outcomes = group.exchange(outcome)
    for rank, each in enumerate(outcomes):
        if isinstance(each, str):
            raise SoarError(f"Rank {rank}: {each}")
    backend.pages = min(outcomes)  # a page has one number on all ranks
    return backend
