"""Waiting for a set of workers that shrinks when one dies."""

from abc import ABC, abstractmethod

from torchrelay._errors import WaitTimeoutError
from torchrelay.sync.folder import Folder, Word
from torchrelay.sync.locks import LockFile, Mutex, Region, attempts


class Rendezvous(ABC):
    """A worker is present while it holds a lock, so one that dies, gives up or is interrupted leaves no trace."""

    purpose: str
    regions: tuple[Region, Region]  # used in turn, since a slow worker may not have left the last one yet

    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    @abstractmethod
    def lock(self) -> Mutex:
        """Held while a worker comes, gives up or ends the rendezvous."""

    @abstractmethod
    def generation(self) -> int:
        """How many have ended."""

    @abstractmethod
    def expected(self) -> set[int]:
        """The ids of the workers to wait for."""

    @abstractmethod
    def end(self, present: set[int]) -> None:
        """Run by one of those present when all are. It adds one to `generation`, as its last act."""

    def present(self) -> set[int]:
        return self.folder.members(self.regions[self.generation() % 2])

    def wait(self, timeout: float | None) -> None:
        with LockFile(self.folder.locks) as membership:
            with self.lock():
                number = self.generation()
                membership.take(self.regions[number % 2] + self.folder.worker_id, shared=True)
            for _ in attempts(timeout):
                with self.lock():
                    if not self._absent(number):
                        return
            with self.lock():
                absent = self._absent(number)
                membership.close()  # under the lock, so that nobody counts a worker that has given up
        if absent:
            raise WaitTimeoutError(
                f"Workers {sorted(absent)} of the store {self.folder.path} had not come to {self.purpose} after "
                f"{timeout} s. Raise the timeout, or close the workers that take no part."
            )

    def _absent(self, number: int) -> set[int]:
        """Who keeps generation `number` from ending. If nobody does, it has ended on return."""
        if self.generation() != number:
            return set()
        present = self.present()
        absent = self.expected() - present
        if not absent:
            self.end(present)
        return absent


class Barrier(Rendezvous):
    purpose = "the barrier"
    regions = Region.AT_EVEN_BARRIER, Region.AT_ODD_BARRIER

    def __init__(self, folder: Folder, workers: int = 0) -> None:
        super().__init__(folder)
        self._workers = workers

    def lock(self) -> Mutex:
        return Mutex(self.folder.locks, Region.BARRIER)

    def generation(self) -> int:
        return self.folder.header[Word.BARRIERS]

    def expected(self) -> set[int]:
        yet_to_attach = set(range(self.folder.header[Word.WORKERS_EVER], self._workers))
        return yet_to_attach | self.folder.members(Region.WORKERS)

    def end(self, present: set[int]) -> None:
        self.folder.header[Word.BARRIERS] += 1
