"""Allocates KV cache pages to growing sequences without deadlock."""

import heapq
from dataclasses import dataclass, field


@dataclass(eq=False)
class PageAllocation:
    max_page_count: int
    pages: list[int] = field(default_factory=list)


class PageAllocator:
    """The banker's algorithm, in order of age.

    A page is granted only if each older allocation can still reach its maximum once all that are older than it have
    been freed. So the oldest sequence never waits, and no sequence is preempted.
    """

    def __init__(self, page_count: int) -> None:
        # A heap: lowest indices first, so the device's pool need only cover the pages in use.
        self._free_pages = list(range(page_count))
        self._allocations: list[PageAllocation] = []

    @property
    def free_page_count(self) -> int:
        return len(self._free_pages)

    def create_allocation(self, page_count: int, max_page_count: int) -> PageAllocation | None:
        """None if `page_count` pages cannot be granted now. `max_page_count` must not exceed the pool's size."""
        self._allocations.append(allocation := PageAllocation(max_page_count))
        if self.grow_allocation(allocation, page_count):
            return allocation
        self._allocations.pop()
        return None

    def grow_allocation(self, allocation: PageAllocation, page_count: int) -> bool:
        """Whether `allocation` now has `page_count` pages. If not, it is unchanged."""
        if (missing_count := page_count - len(allocation.pages)) <= 0:
            return True
        available_count = len(self._free_pages) - missing_count
        if available_count < 0:
            return False
        for older in self._allocations[: self._allocations.index(allocation)]:
            available_count += len(older.pages)
            if available_count < older.max_page_count:
                return False
        allocation.pages += (heapq.heappop(self._free_pages) for _ in range(missing_count))
        return True

    def free_allocation(self, allocation: PageAllocation) -> None:
        self._allocations.remove(allocation)
        for page in allocation.pages:
            heapq.heappush(self._free_pages, page)
