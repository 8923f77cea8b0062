/* Draws mirrored spheres, with shadows, into a PGM file: raytrace PICTURE */
#include <math.h>
#include <stdio.h>

enum { SIDE = 384, SPHERES = 64, BOUNCES = 3 };
typedef struct { float x, y, z; } Vector;

static float centre_x[SPHERES], centre_y[SPHERES], centre_z[SPHERES], radius[SPHERES];

static float dot(Vector a, Vector b) { return a.x * b.x + a.y * b.y + a.z * b.z; }

static Vector step(Vector from, Vector along, float by) {
    return (Vector){from.x + along.x * by, from.y + along.y * by, from.z + along.z * by};
}

static Vector unit(Vector v) { return step((Vector){0, 0, 0}, v, 1 / sqrtf(dot(v, v))); }

static Vector from_centre(int sphere, Vector point) {
    return step(point, (Vector){centre_x[sphere], centre_y[sphere], centre_z[sphere]}, -1);
}

/* The first sphere that a ray meets, or -1. */
static int meet(Vector origin, Vector ray, float *nearest) {
    float distance[SPHERES];
    for (int sphere = 0; sphere < SPHERES; sphere++) {
        Vector offset = from_centre(sphere, origin);
        float half = dot(offset, ray);
        float square = half * half - dot(offset, offset) + radius[sphere] * radius[sphere];
        distance[sphere] = square > 0 ? -half - sqrtf(square) : -1;
    }
    int found = -1;
    *nearest = INFINITY;
    for (int sphere = 0; sphere < SPHERES; sphere++)
        if (distance[sphere] > 1e-3f && distance[sphere] < *nearest)
            *nearest = distance[found = sphere];
    return found;
}

static float trace(Vector origin, Vector ray, int bounces) {
    const Vector sun = {-0.48f, 0.64f, -0.6f};
    float distance;
    int sphere = meet(origin, ray, &distance);
    if (sphere < 0) return 0.3f + 0.2f * ray.y;
    Vector point = step(origin, ray, distance), normal = unit(from_centre(sphere, point));
    float light = meet(point, sun, &distance) < 0 ? fmaxf(dot(normal, sun), 0) : 0;
    if (!bounces) return light;
    Vector mirrored = step(ray, normal, -2 * dot(ray, normal));
    return 0.6f * light + 0.4f * trace(point, mirrored, bounces - 1);
}

int main(int count, char **words) {
    FILE *picture = count == 2 ? fopen(words[1], "wb") : NULL;
    if (!picture) return fputs("usage: raytrace PICTURE\n", stderr), 2;
    for (int sphere = 0; sphere < SPHERES; sphere++) {
        centre_x[sphere] = sphere % 8 - 3.5f;
        centre_y[sphere] = sphere / 8 - 3.5f;
        centre_z[sphere] = 8 + sphere * 7 % 5 * 0.5f;
        radius[sphere] = 0.4f + sphere % 3 * 0.1f;
    }
    fprintf(picture, "P5 %d %d 255\n", SIDE, SIDE);
    for (int row = 0; row < SIDE; row++)
        for (int column = 0; column < SIDE; column++) {
            Vector ray = unit((Vector){column - SIDE / 2, SIDE / 2 - row, SIDE});
            fputc(255 * trace((Vector){0, 0, 0}, ray, BOUNCES), picture);
        }
    return fclose(picture) != 0;
}
