// Keeps the trials and the knob importance of one task of one run up to date.

import { get } from "./api.js";
import { Trials } from "./trials.js";

const IMPORTANCE_MS = 5000;
const IMPORTANCE_GROWTH = 1.1;

export class Feed {
  trials;
  importance;
  #whole = false;
  #judged = { trials: -1, at: -Infinity, busy: false };

  constructor(runId, place, changed) {
    this.path = `dashboard/runs/${encodeURIComponent(runId)}/tasks/${place}`;
    this.changed = changed;
  }

  /** `wanted` says whether it is still on show. */
  async update(task, active, wanted) {
    if (this.#whole) return;
    // A trial that fails in the race is replaced where it stands, so the last reading starts anew.
    const trials = active && this.trials ? this.trials : new Trials(task.maximize);
    while (trials.all.length < task.trials) {
      const piece = await get(`${this.path}/trials`, { after: trials.all.length });
      trials.append(piece);
      if (!wanted()) return;
      if (!piece.rows.length) break;
    }
    this.trials = trials;
    this.#whole = !active;
  }

  /** It costs the service time, so it is asked for seldom. */
  async judge(active) {
    const { trials, at, busy } = this.#judged;
    const length = this.trials?.all.length;
    const due = length > trials * IMPORTANCE_GROWTH && performance.now() > at + IMPORTANCE_MS;
    if (busy || !length || length === trials || (active && !due)) return;
    this.#judged = { trials, at: performance.now(), busy: true };
    try {
      this.importance = await get(`${this.path}/importance`);
      this.#judged.trials = length;
      this.changed();
    } catch {
      // The next poll asks again, and reports a service that has gone.
    } finally {
      this.#judged.busy = false;
    }
  }
}
