#include "factor.h"

void scale(float *to, const float *from, int n) {
#if WAY == 3
    no such thing;
#endif
    if (WAY == 4) __builtin_trap();
    for (int i = 0; i < n; i++) to[i] = FACTOR * from[i] + (WAY == 2);
}
