// Fetches the trials, knob importance and variants of one task of one run, and keeps them current.

import { get } from "./api.js";
import { Trials } from "./trials.js";

// By how much an active run's trials must grow, and how many milliseconds must pass.
const SELDOM = {
  importance: { growth: 1.1, pause: 5000 },
  variants: { growth: 1.5, pause: 15_000 },
};

export class TaskLoader {
  trials;
  importance;
  variants;
  #complete = false;
  #asked = {};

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

  updateImportance(active) {
    return this.#updateSeldom("importance", this.trials?.all.length, active);
  }

  /** `trials` counts those of all the workloads with this task's name. */
  updateVariants(trials, active) {
    if (!trials && !active) this.variants = { problem: "There are no trials." };
    return this.#updateSeldom("variants", trials, active);
  }

  /** These are costly for the service, and hold up its timings, so an active run asks seldom. */
  async #updateSeldom(what, trials, active) {
    const last = (this.#asked[what] ??= { trials: -1, time: -Infinity });
    const { growth, pause } = SELDOM[what];
    const due = trials > last.trials * growth && performance.now() > last.time + pause;
    // A run's races change its winners, and add no trials.
    const isCurrent = trials === last.trials && active === last.active;
    if (last.busy || !trials || isCurrent || (active && !due)) return;
    Object.assign(last, { time: performance.now(), busy: true });
    try {
      this[what] = await get(`${this.path}/${what}`);
      Object.assign(last, { trials, active });
      this.onChange();
    } catch {
      // The next poll asks again, and reports a service that has gone.
    } finally {
      last.busy = false;
    }
  }
}
