"""The joint search: each trial goes to the pair of workload and config that promises most.

It aims at the weighted geometric mean of the workloads' costs, so a pair's promise is its weight
times its expected improvement in log cost, over its expected seconds. Every workload first gets one
trial. Then it works in rounds: update the `WorkloadModel`, make a `Shortlist` for some workloads,
and pick from those. A round sees a bounded number of workloads and results, so a trial costs as
much search among a thousand workloads as among ten.
"""

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from random import Random
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.search.joint.member import Candidate, Catalogue, Member
from aiotune.search.joint.shortlist import Shortlist, make_shortlists
from aiotune.search.joint.trial_seconds import TrialSeconds
from aiotune.search.joint.variant_checks import likely_variants, missing_checks
from aiotune.search.protocols import SearchSpace
from aiotune.search.strategies.base import affordable_sample
from aiotune.search.surrogate.workload_model import Row, WorkloadModel
from aiotune.search.warm_start import usable_hints

_Pair = tuple[Member, Candidate]

_STARTERS = 4  # Configs that the workloads share for their first trials, before there is a model.
_MIN_COMPARISONS = 12  # Results beyond each workload's first, which the first fit needs.
_REFIT_GROWTH = 1.6  # The model is fitted anew when those grow by this factor.
_MAX_SCORED, _MAX_OTHERS = 64, 16  # Workloads in a round, and others that lend it their results.
_MIN_PICKS, _MAX_PICKS = 3, 64  # Between these, a round's picks follow the workloads and results.
_PICKS_PER_WORKLOAD, _PICKS_PER_RESULT = 0.6, 0.08
_MAX_PROVEN = 64  # Configs that did well somewhere, and so are scored everywhere.
_KEPT_PROMISING = 6
_MAX_HINTS = 64  # Of a member's nearest source, which the model takes as a workload of its own.
# A workload with many trials has less to learn from others. Between these mean counts, a growing
# share of the effort goes to the workloads in turn, each with its own search. On the recorded GPU
# spaces, with a GPU for each workload, a final share of 0.5 did worse than searching them apart.
_OWN_FROM, _OWN_UNTIL, _OWN_SHARE = 10, 32, 0.9
_MAX_OWN_SEARCHES, _LENDERS = 32, 2  # Each takes megabytes, and learns from so many others.
# The progress from which likely variants are checked, and that until which they may change.
_CHECK_FROM, _VARIANTS_UNTIL = 0.8, 0.9
_VARIANTS, _FEWER_VARIANTS = 6, (1, 3)  # The usual count; others, if trials are not scarce.
_AMPLE_TRIALS = 16  # For each workload.


class JointSearch:
    def __init__(
        self,
        members: Sequence[Mapping[str, Any]],
        spaces: Mapping[str, Callable[[], SearchSpace]],
        seed: int,
    ) -> None:
        self._rng = Random(seed)
        self._catalogue = Catalogue()
        self._model = WorkloadModel(seed)
        self._seconds = TrialSeconds()
        self._members: list[Member] = []
        self._open: dict[int, Member] = {}
        self._comparisons = self._fitted_at = self._rounds = self._picks_left = 0
        self._add_members(members, spaces)
        self._tuned = list(self._open.values())
        self._unstarted = deque(sorted(self._tuned, key=lambda member: -member.weight))
        self._turns = [(0.0, index) for index in self._open]  # A heap, by trials for its weight.
        self._starters: list[Candidate] = []
        self._shortlists: dict[Member, Shortlist] = {}
        self._run_seconds: dict[Member, float] = {}
        self._build_seconds = self._own_effort_owed = 0.0
        self._repeat_effort = 1.0  # That of a trial without a build, where one with a build is 1.
        self._builds = self._told = 0
        self._checks: deque[_Pair] = deque()
        self._variants: list[list[Candidate]] = []
        self._checking = False

    def tell(self, index: int, config: Config, loss: float | None, seconds: float | None) -> None:
        member, candidate = self._members[index], self._catalogue.get(config)
        loss = loss if loss is not None and math.isfinite(loss) else None
        is_first = not candidate.passes and not candidate.failures
        if seconds is not None:
            self._seconds.learn(index, seconds, first=is_first)
        if index in self._open and (point := member.point(candidate)):
            member.candidate(point)  # Adds the user's features.
        self._catalogue.mark_built(candidate)
        candidate.passes += loss is not None
        candidate.failures += loss is None
        self._told += 1
        self._builds += is_first
        self._learn(member, candidate, loss)

    def close(self, indices: Iterable[int]) -> None:
        for index in indices:
            if member := self._open.pop(index, None):
                self._shortlists.pop(member, None)

    def ask(self, n: int, progress: float) -> list[tuple[int, Config]]:
        """Up to `n` new pairs. Fewer only when the open members have no more."""
        pairs: list[tuple[int, Config]] = []
        while len(pairs) < n and (pair := self._next(progress)):
            member, candidate = pair
            member.start(candidate)
            if shortlist := self._shortlists.get(member):
                shortlist.take(candidate)
            self._picks_left -= 1
            pairs.append((member.index, {k: candidate.config[k] for k in member.space.knobs}))
        return pairs

    def _add_members(
        self, members: Sequence[Mapping[str, Any]], spaces: Mapping[str, Callable[[], SearchSpace]]
    ) -> None:
        for given in members:
            if given["id"] is None:
                self._add_lender(given["workload"], given["hints"], math.inf)
                continue
            index, facts = (
                len(self._members),
                (spaces[given["id"]], given["weight"], given["hints"]),
            )
            member = Member(index, given["workload"], self._catalogue, self._rng, *facts)
            self._members.append(member)
            self._open[index] = member
            for config in given["pending"]:
                member.start(self._catalogue.get(config))
        for member in self._open.values():
            if member.hints:
                # The added entry lets the model learn how far hints can be trusted.
                self._add_lender({**member.workload, "is a hint": True}, member.hints, _MAX_HINTS)

    def _add_lender(self, workload: Mapping[str, Any], hints: Sequence[Any], limit: float) -> None:
        lender = Member(len(self._members), workload, self._catalogue, self._rng)
        self._members.append(lender)
        results = usable_hints(hints[0]) if hints else []
        if len(results) > limit:
            half = int(limit) // 2
            results = results[:half] + self._rng.sample(results[half:], half)
        for config, loss in results:
            self._learn(lender, self._catalogue.get(config), loss)

    def _learn(self, member: Member, candidate: Candidate, loss: float | None) -> None:
        member.tell(candidate, loss)
        self._comparisons += member.best is not None and len(member.losses) > 1

    def _next(self, progress: float) -> _Pair | None:
        while self._unstarted:
            member = self._unstarted[0]
            waits = member.index in self._open and not member.known
            if waits and (candidate := self._first_config(member)):
                return member, candidate
            self._unstarted.popleft()
        if not self._open or self._comparisons < _MIN_COMPARISONS:
            return self._next_in_turn(self._unmodelled_config)
        checks_begin = progress >= _CHECK_FROM and not self._checking
        if self._picks_left <= 0 or not self._shortlists or checks_begin:
            self._begin_round(progress)
        while self._checks:
            member, candidate = self._checks.popleft()
            if member.index in self._open and member.can_try(candidate):
                return member, candidate
        is_own = self._own_effort_owed > 0
        if is_own:
            pair = self._next_in_turn(self._own_config)
        else:
            pair = self._most_promising() or self._next_in_turn(Member.next_random)
        if pair:
            effort = self._repeat_effort if pair[1].built else 1
            self._own_effort_owed += effort * (self._own_share() - is_own)
        return pair

    def _own_share(self) -> float:
        """The share of the effort that goes to the members' own searches."""
        if len(self._tuned) > _MAX_OWN_SEARCHES:
            return 0.0
        effort = self._builds + (self._told - self._builds) * self._repeat_effort
        ripeness = (effort / len(self._tuned) - _OWN_FROM) / (_OWN_UNTIL - _OWN_FROM)
        return _OWN_SHARE * min(max(ripeness, 0), 1)

    def _first_config(self, member: Member) -> Candidate | None:
        if self._comparisons >= _MIN_COMPARISONS:
            if member not in self._shortlists:
                waiting = (m for m in self._unstarted if m.index in self._open and not m.known)
                self._score(list(itertools.islice(waiting, _MAX_SCORED)))
            return member.next_hint() or self._best_of(member)[1] or member.next_random()
        if hint := member.next_hint():
            return hint
        self._starters = [starter for starter in self._starters if starter.chance > 0.5]
        usable = list(filter(member.can_try, self._starters[-4 * _STARTERS :]))
        if len(self._starters) >= _STARTERS and usable:
            return self._rng.choice(usable)
        if candidate := member.next_random():
            self._starters = [*self._starters[-4 * _STARTERS :], candidate]
        return candidate

    def _next_in_turn(self, propose: Callable[[Member], Candidate | None]) -> _Pair | None:
        """A config for the member that has had the fewest trials for its weight."""
        while self._turns:
            stale, index = self._turns[0]
            if (member := self._open.get(index)) is None:
                heapq.heappop(self._turns)
            elif (turn := len(member.known) / max(member.weight, 1e-300)) > stale:
                heapq.heapreplace(self._turns, (turn, index))
            elif candidate := propose(member):
                return member, candidate
            else:
                self.close([index])
        return None

    def _unmodelled_config(self, member: Member) -> Candidate | None:
        return member.next_hint() or member.next_random()

    def _own_config(self, member: Member) -> Candidate | None:
        if (search := member.own_search) is None:
            others = (other for other in self._tuned if other is not member)
            lenders = heapq.nlargest(_LENDERS, others, key=lambda other: len(other.losses))
            search = member.start_own_search(lenders)
        while points := search.ask(1):
            if new := member.candidates(points):
                return new[0]
        return None

    def _best_of(self, member: Member) -> tuple[float, Candidate | None]:
        return self._shortlists[member].best(self._run_seconds[member], self._build_seconds)

    def _most_promising(self) -> _Pair | None:
        """Priorities fall as a member is picked, so only the leading one is computed again."""
        while self._shortlists:
            member = max(self._shortlists, key=lambda member: member.priority)
            stale = member.priority
            member.priority, candidate = self._best_of(member)
            if candidate is None:
                del self._shortlists[member]
            elif not member.priority < stale:
                return member, candidate
        return None

    def _begin_round(self, progress: float) -> None:
        self._rounds += 1
        self._checking = progress >= _CHECK_FROM
        # Priorities go stale as the model learns, so some places go to those that waited longest.
        waiting = _MAX_SCORED if self._checking else _MAX_SCORED // 2
        scored = heapq.nsmallest(waiting, self._open.values(), key=lambda m: m.last_round)
        leading = heapq.nlargest(_MAX_SCORED, self._open.values(), key=lambda m: m.priority)
        scored = list(dict.fromkeys(scored + leading))[:_MAX_SCORED]
        proven = self._score(scored)
        picks = max(_PICKS_PER_WORKLOAD * len(self._open), _PICKS_PER_RESULT * self._told)
        self._picks_left = int(min(max(picks, _MIN_PICKS), _MAX_PICKS))
        if self._checking:
            self._plan_checks(scored, proven, progress)

    def _score(self, scored: list[Member]) -> list[Candidate]:
        """Bring the model up to date, and make shortlists. Returns configs that have done well."""
        for member, shortlist in self._shortlists.items():
            member.promising = shortlist.remaining(_KEPT_PROMISING)
        if self._comparisons >= _REFIT_GROWTH * self._fitted_at:
            self._fitted_at = self._comparisons
            drawn = [m.candidates(affordable_sample(m.space, 16, self._rng)) for m in scored[:8]]
            examples = [candidate.inputs for some in drawn for candidate in some]
            self._model.fit([m.workload for m in self._members], _rows(self._members), examples)
        chosen = set(scored)
        others = [member for member in self._members if member.best and member not in chosen]
        room = _MAX_SCORED + _MAX_OTHERS - sum(member.best is not None for member in scored)
        teachers = scored + self._rng.sample(others, min(len(others), room))
        self._model.update(_rows(teachers))
        votes: Counter[Candidate] = Counter()
        for member in teachers:
            for rank, candidate in enumerate(member.top(max(3, _MAX_PROVEN // len(teachers)))):
                votes[candidate] += 1 + 4 // (1 + rank)
        proven = [candidate for candidate, _ in votes.most_common(_MAX_PROVEN)]
        shortlists = make_shortlists(self._model, scored, proven, self._rng)
        self._shortlists = dict(zip(scored, shortlists, strict=True))
        runs, self._build_seconds = self._seconds.estimate([member.index for member in scored])
        self._run_seconds = dict(zip(scored, runs, strict=True))
        self._repeat_effort = sum(runs) / (sum(runs) + len(runs) * self._build_seconds)
        for member in scored:
            member.priority = self._best_of(member)[0] if member.known else math.inf
            member.last_round = self._rounds
        return proven

    def _plan_checks(self, scored: list[Member], proven: list[Candidate], progress: float) -> None:
        working = [member for member in scored if member.best]
        # Checks teach much, so variants are chosen again, unless this round saw only some members.
        may_change = progress < _VARIANTS_UNTIL and len(self._open) <= _MAX_SCORED
        if working and (may_change or not self._variants):
            ample = self._told >= _AMPLE_TRIALS * len(self._tuned)
            counts = [_VARIANTS, *(_FEWER_VARIANTS if ample else ())]
            self._variants = likely_variants(self._model, working, proven, counts)
        self._checks = deque(
            check for some in self._variants for check in missing_checks(self._model, working, some)
        )


def _rows(members: Iterable[Member]) -> list[Row]:
    return [(m.index, tried.inputs, loss) for m in members for tried, loss in m.losses.items()]
