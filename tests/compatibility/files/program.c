#include <stdio.h>
#include <stdlib.h>
#include "factor.h"

int main(int count, char **words) {
    int level = atoi(words[1]);
    FILE *answer = fopen("answer.txt", "w");
    fprintf(answer, "%d\n", 21 * FACTOR + (level == 2));
    fclose(answer);
    printf("took %d s\n", 10 + level + BLOCK);
    return level == 3;
}
