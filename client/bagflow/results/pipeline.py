"""Applies the results of a bag and of the steps before it, each after those that it came after."""

import contextlib
import os
from collections.abc import AsyncGenerator, Iterable, Sequence

from pyroaring import BitMap

from bagflow.errors import NotFoundError, StorageError
from bagflow.results import journal
from bagflow.results.applier import Applier
from bagflow.results.journal import OtherSteps
from bagflow.results.outcomes import Applied
from bagflow.results.replaced import ReplacedParents
from bagflow.transport.remote import RemoteBag, is_running
from bagflow_common.files.directories import directory_of
from bagflow_common.files.inherited.ancestors import ancestors_of
from bagflow_common.files.paths import shown
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, Result, Version
from bagflow_proto.v1.client_pb2 import News, Watch


class _Step:
    """One bag, and how far its results have been applied."""

    def __init__(self, bag: RemoteBag, applier: Applier | None) -> None:
        self.bag = bag
        self.applier = applier  # None if its files do not belong here
        self.watch = Watch(with_results=True)
        self.succeeded = BitMap()
        self.is_whole = False  # all of its tasks have succeeded, or it is gone
        self.has_files_elsewhere = False

    @property
    def label(self) -> str:
        return self.bag.spec.name or self.bag.id


class PipelineApplier:
    """Brings the files of a bag into a directory, with those of the steps before it.

    `earlier` are those steps, each after its own ancestors and with whether this machine has its directory.
    With `only_at_home`, nothing is changed unless the directory is the bag's own.
    """

    def __init__(
        self,
        bag: RemoteBag,
        earlier: Sequence[tuple[RemoteBag, bool]],
        directory: bytes,
        *,
        durable: bool = True,
        only_at_home: bool = False,
    ) -> None:
        home, root = directory_of(bag.spec).path, os.path.realpath(directory)
        self._is_home = bool(home) and os.path.realpath(home) == root
        bags, roots = [*(each for each, _ in earlier), bag], dict[str, bytes]()
        for each, is_here in (*earlier, (bag, True)) if self._is_home or not only_at_home else ():
            if (its_home := directory_of(each.spec).path) == home:
                roots[each.id] = root
            elif is_here and self._is_home:
                roots[each.id] = os.path.realpath(its_home)
        journals = [os.fsencode(journal.path_of(each.spec, roots.get(each.id, root))) for each in bags]
        self._steps: dict[str, _Step] = {}
        for place, each in enumerate(bags):
            others = OtherSteps(journals[:place], journals[place + 1 :])
            is_durable = durable or each is not bag
            applier = Applier(each, roots[each.id], durable=is_durable, others=others) if each.id in roots else None
            self._steps[each.id] = _Step(each, applier)
        self._last = self._steps[bag.id]
        self._replaced = ReplacedParents()

    def close(self) -> None:
        for step in self._steps.values():
            if step.applier:
                step.applier.close()

    async def apply(self, results: Sequence[Result]) -> None:
        """Apply some of the bag's own results."""
        await self._apply(self._last, results)

    async def finish(self) -> None:
        """Apply whatever else the earlier steps have done so far."""
        for step in self._steps.values():
            with contextlib.suppress(NotFoundError):
                if step is not self._last and not step.is_whole:
                    seen = (await step.bag.ask(watch=Watch())).news.seen
                    has_news = _stamps(seen) != _stamps(step.watch.seen)
                    while has_news and not step.has_files_elsewhere:
                        has_news = (await self._pull(step)).more

    async def fetch(self) -> AsyncGenerator[tuple[int, bytes], None]:
        """Also put back what is missing. Gives each file's task and path as the file arrives."""
        for step in self._steps.values():
            home = directory_of(step.bag.spec).path
            is_beside = self._is_home and home != directory_of(self._last.bag.spec).path
            with contextlib.suppress(*[NotFoundError] * (step is not self._last)):
                async for page in step.bag.pages(with_output=False):
                    # In the order in which they finished, since a task may have changed what an earlier one wrote.
                    rows = sorted(page, key=lambda row: row.recorded_unix_s)
                    outcomes = await self._apply(step, [row.result for row in rows], restore=True)
                    for outcome in sorted(outcomes, key=lambda outcome: outcome.task):
                        for path in outcome.paths:
                            yield outcome.task, os.path.join(home, path) if is_beside else path
            self._rest(step)

    def notes(self) -> list[str]:
        """What the user should know, though nothing went wrong."""
        notes, away = [], [step for step in self._steps.values() if step.has_files_elsewhere]
        if away and self._last.applier is None:
            whose = "its files" if away == [self._last] else "its files and those of the steps before it"
            notes.append(
                f"this is not the bag's own directory; `bagflow fetch {self._last.bag.id}` brings {whose} here"
            )
        for step in away:
            if (home := directory_of(step.bag.spec).path) != directory_of(self._last.bag.spec).path:
                notes.append(f"{step.label} came from {shown(home)}; `bagflow fetch {step.bag.id}` brings its files")
        for step in self._steps.values():
            notes += self._titled(step, step.applier.summary.notes() if step.applier else ())
        return notes

    def error(self) -> StorageError | None:
        errors = [(step, step.applier.summary.error()) for step in self._steps.values() if step.applier]
        paragraphs = [text for step, error in errors if error for text in self._titled(step, [str(error)])]
        paragraphs += (
            f"task {task} of {self._steps[bag].label} was shown files of {self._steps[parent].label} that another "
            "run's have replaced since, as after a partition; submit that step and the later ones again"
            for bag, task, parent in self._replaced.find()
        )
        return StorageError("\n".join(paragraphs)) if paragraphs else None

    def _titled(self, step: _Step, texts: Iterable[str]) -> list[str]:
        return [text if step is self._last else f"in {step.label}, {text}" for text in texts]

    async def _apply(self, step: _Step, results: Sequence[Result], *, restore: bool = False) -> list[Applied]:
        outcomes = []
        if len(self._steps) > 1:
            self._replaced.add(step.bag.id, results, is_parent=step is not self._last)
        if with_files := [result for result in results if result.changes or result.files]:
            if step.applier:
                await self._apply_ancestors(step, with_files)
                outcomes = await step.applier.apply(with_files, restore=restore)
            step.has_files_elsewhere = step.applier is None
        if step is not self._last:
            step.succeeded.update([result.task for result in results if result.state == TASK_STATE_SUCCEEDED])
        return outcomes

    async def _apply_ancestors(self, step: _Step, results: Sequence[Result]) -> None:
        for ancestor in ancestors_of(step.bag.spec.inheritance).list:
            if (earlier := self._steps.get(ancestor.bag)) is None or earlier.applier is None or earlier.is_whole:
                continue
            tasks = BitMap([result.task for result in results])
            try:
                while not (earlier.is_whole or (ancestor.each and tasks.issubset(earlier.succeeded))):
                    news = await self._pull(earlier)
                    if not (news.more or is_running(news.status)):
                        break
            except NotFoundError:
                earlier.is_whole = True

    async def _pull(self, step: _Step) -> News:
        news = (await step.bag.ask(watch=step.watch)).news
        await self._apply(step, news.results)
        step.watch.seen.CopyFrom(news.seen)
        step.is_whole = not news.more and news.status.HasField("seal") and news.status.succeeded == news.status.total
        if step.is_whole:
            self._rest(step)
        return news

    def _rest(self, step: _Step) -> None:
        """A long pipeline must not keep every step's journal open."""
        if step.applier:
            step.applier.close()


def _stamps(version: Version) -> set[tuple[int, int, int]]:
    return {(stamp.term, stamp.keeper, stamp.number) for stamp in version.stamps}
