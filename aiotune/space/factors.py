"""Prime factors and divisors, with bounded effort."""

import math
from collections import Counter

_SMALL_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41)
_PRIMALITY_LIMIT = 3 * 10**24
"""Below this, Miller-Rabin with the small primes as witnesses is never wrong."""
_RHO_STEPS = 30_000


def prime_powers(n: int) -> dict[int, int] | None:
    """The power of each prime in a positive `n`, in rising order. None if that is too hard."""
    powers: Counter[int] = Counter()
    for prime in _SMALL_PRIMES:
        while n % prime == 0:
            powers[prime] += 1
            n //= prime
    waiting = [n] if n > 1 else []
    while waiting:
        n = waiting.pop()
        if n < _PRIMALITY_LIMIT and _is_prime(n):
            powers[n] += 1
        elif (root := math.isqrt(n)) ** 2 == n:
            waiting += [root, root]
        elif factor := _some_factor(n):
            waiting += [factor, n // factor]
        else:
            return None
    return dict(sorted(powers.items()))


def divisors_up_to(
    powers: dict[int, int], limit: int, max_count: float = math.inf
) -> list[int] | None:
    """The sorted divisors, up to `limit`, of a factorised number. None if over `max_count`."""
    found = [1]
    for prime, power in powers.items():
        multiples = found
        for _ in range(power):
            multiples = [divisor * prime for divisor in multiples if divisor * prime <= limit]
            found = found + multiples
            if len(found) > max_count:
                return None
    return sorted(found)


def _is_prime(n: int) -> bool:
    twos = ((n - 1) & (1 - n)).bit_length() - 1
    for witness in _SMALL_PRIMES:
        power = pow(witness, (n - 1) >> twos, n)
        if power != 1 and all(pow(power, 1 << times, n) != n - 1 for times in range(twos)):
            return False
    return True


def _some_factor(n: int) -> int | None:
    """A proper factor by Pollard's rho, or None if its steps run out."""
    offset, slow, fast = 1, 2, 2
    for _ in range(_RHO_STEPS):
        slow = (slow * slow + offset) % n
        fast = ((fast * fast + offset) ** 2 + offset) % n
        factor = math.gcd(slow - fast, n)
        if factor == n:
            offset, slow, fast = offset + 1, 2, 2
        elif factor > 1:
            return factor
    return None
