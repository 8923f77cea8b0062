// Fetches the trials and the knob importance of one task of one run, and keeps them up to date.

import { get } from "./api.js";
import { Trials } from "./trials.js";

const IMPORTANCE_MS = 5000;
const IMPORTANCE_GROWTH = 1.1;

export class TaskLoader {
  trials;
  importance;
  #complete = false;
  #lastImportance = { trials: -1, time: -Infinity, busy: false };

  constructor(runId, index, onChange) {
    this.path = `dashboard/runs/${encodeURIComponent(runId)}/tasks/${index}`;
    this.onChange = onChange;
  }

  /** Fetches the trials that are missing, for as long as `isShown()` holds. */
  async updateTrials(task, active, isShown) {
    if (this.#complete) return;
    // A trial that fails in the race is replaced in place, so a finished run is fetched anew.
    const trials = active && this.trials ? this.trials : new Trials(task.maximize);
    while (trials.all.length < task.trials) {
      const batch = await get(`${this.path}/trials`, { after: trials.all.length });
      trials.append(batch);
      if (!isShown()) return;
      if (!batch.rows.length) break;
    }
    this.trials = trials;
    this.#complete = !active;
  }

  /** Importance is costly for the service, so an active run asks for it seldom. */
  async updateImportance(active) {
    const { trials, time, busy } = this.#lastImportance;
    const length = this.trials?.all.length;
    const due = length > trials * IMPORTANCE_GROWTH && performance.now() > time + IMPORTANCE_MS;
    if (busy || !length || length === trials || (active && !due)) return;
    this.#lastImportance = { trials, time: performance.now(), busy: true };
    try {
      this.importance = await get(`${this.path}/importance`);
      this.#lastImportance.trials = length;
      this.onChange();
    } catch {
      // The next poll asks again, and reports a service that has gone.
    } finally {
      this.#lastImportance.busy = false;
    }
  }
}
