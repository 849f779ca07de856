"""The sites as the server knows them: who is expected, who answered, and who is missing."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from rewriter.deployment.protocol import Message, Refusal
from rewriter.deployment.site_program import SiteProgram

_Reply = TypeVar("_Reply")

POLL_SECONDS = 0.25


class SiteError(RuntimeError):
    """A call that too few sites completed. `faults` says, by each one's name, what went wrong there."""

    def __init__(self, problem: str, faults: Mapping[str, str] | None = None) -> None:
        self.faults = dict(faults or {})
        super().__init__(problem + listing(self.faults))


class Transport(Protocol):
    def connected(self) -> dict[int, str]:
        """The sites' ids, each with the name that it is registered under, or ""."""

    def exchange(self, requests: Mapping[int, Message], timeout: float) -> dict[int, Message | str]:
        """For each site, its one reply, or what happened instead, in words that follow its name."""


@dataclass
class Report:
    """Of one call at the sites. Each dict is by the sites' names."""

    answered: list[str] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)
    exchanges: int = 0
    bytes_down: Counter[str] = field(default_factory=Counter)
    bytes_up: Counter[str] = field(default_factory=Counter)


class Roster:
    """`names` has every site that has once been seen. It stays expected, so that none drops out unnoticed."""

    def __init__(self, transport: Transport, min_sites: int | None, timeout: float, max_reply_bytes: int) -> None:
        self.min_sites, self.timeout, self.max_reply_bytes = min_sites, timeout, max_reply_bytes
        self.names: dict[int, str] = {}
        self.last_call = Report()
        self._transport = transport
        self._programs: dict[int, set[str]] = defaultdict(set)

    def connected(self) -> set[int]:
        connected = self._transport.connected()
        for site, name in sorted(connected.items(), key=lambda item: item[::-1]):
            if site not in self.names:
                self.names[site] = f"{name} ({site})" if name in self.names.values() else name or str(site)
        return set(connected)

    def wait_for(self, count: int) -> None:
        deadline = time.monotonic() + self.timeout
        while (found := len(self.connected())) < count:
            if time.monotonic() > deadline:
                raise SiteError(f"after {self.timeout:g} s, {found} of the {count} sites needed are connected")
            time.sleep(POLL_SECONDS)

    def ask(
        self, program: SiteProgram, requests: Mapping[int, Message], read: Callable[[Message], _Reply]
    ) -> tuple[dict[int, _Reply], dict[int, str]]:
        """The replies, and the other sites' faults. `read` raises a `ValueError` that says what a site sent."""
        outcomes = self._send(program, requests)
        # A site that has restarted has lost the program, and has done nothing with the request.
        forgot = {"refusal": Refusal.UNKNOWN_PROGRAM.name.encode()}
        if again := {site: requests[site] for site, outcome in outcomes.items() if outcome == forgot}:
            for site in again:
                self._programs[site].clear()
            outcomes |= self._send(program, again)
        replies, faults = {}, {}
        for site in requests:
            outcome = outcomes[site]
            if isinstance(outcome, str):
                faults[site] = outcome
            elif (size := _size(outcome)) > self.max_reply_bytes:
                faults[site] = f"sent {size:,} bytes, and max_reply_bytes is {self.max_reply_bytes:,}"
            elif "refusal" in outcome:
                refusal = Refusal.__members__.get(outcome["refusal"].decode(errors="replace"))
                faults[site] = refusal.value if refusal else "refused, for a reason that this release does not know"
                faults[site] += f", whose digest is {program.digest}" * (refusal is Refusal.NOT_PINNED)
            else:
                try:
                    replies[site] = read(outcome)
                    self._programs[site].add(program.digest)
                except ValueError as error:
                    faults[site] = f"sent {error}"
        return replies, faults

    def _send(self, program: SiteProgram, requests: Mapping[int, Message]) -> dict[int, Message | str]:
        whole = {
            site: request if program.digest in self._programs[site] else request | {"program": program.content}
            for site, request in requests.items()
        }
        outcomes = self._transport.exchange(whole, self.timeout)
        self.last_call.exchanges += 1
        for site, outcome in outcomes.items():
            self.last_call.bytes_down[self.names[site]] += _size(whole[site])
            self.last_call.bytes_up[self.names[site]] += 0 if isinstance(outcome, str) else _size(outcome)
        return outcomes


def listing(faults: Mapping[str, str]) -> str:
    return "".join(f"\n  site {name} {fault}" for name, fault in faults.items())


def _size(message: Message) -> int:
    return sum(len(name) + len(part) for name, part in message.items())
