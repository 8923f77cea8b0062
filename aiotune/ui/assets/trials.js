// One task's trials. They arrive in batches, in the format of `trial_rows` in view_model.py.

export class Trials {
  /**
   * Each has `index`, `cost`, `config`, `metrics` and `stopped`. If its cost is null, `failure` says
   * why, even if it was only stopped early.
   */
  all = [];
  /** The indices of the trials that beat all before them. */
  improvements = [];
  /** Each knob's values, as text. */
  knobs = new Map();
  #causes = new Map();

  constructor(maximize, resumedAt = []) {
    this.maximize = maximize;
    this.resumedAt = resumedAt;
  }

  append({ settings, failures, rows }) {
    for (const [knob, value] of settings) {
      this.knobs.set(knob, (this.knobs.get(knob) ?? new Set()).add(value));
    }
    const known = failures.map(([status, cause, message, summary]) => ({
      message,
      cause: this.#cause(status, cause, summary),
    }));
    for (const [cost, failure, config, metrics] of rows) {
      const trial = {
        index: this.all.length,
        cost,
        failure: known[failure] ?? null,
        stopped: known[failure]?.cause.status === "stopped",
        config: config.map((index) => settings[index]),
        metrics,
      };
      this.all.push(trial);
      trial.failure?.cause.trials.push(trial);
      if (this.#improves(cost)) this.improvements.push(trial.index);
    }
    return this;
  }

  get best() {
    return this.all[this.improvements.at(-1)];
  }

  /** The failures by cause, the commonest first. */
  get causes() {
    const causes = [...this.#causes.values()].filter((cause) => cause.status !== "stopped");
    return causes.sort((a, b) => b.trials.length - a.trials.length);
  }

  #improves(cost) {
    if (cost === null || !this.best) return cost !== null;
    return this.maximize ? cost > this.best.cost : cost < this.best.cost;
  }

  #cause(status, digest, summary) {
    const key = `${status} ${digest}`;
    if (!this.#causes.has(key)) this.#causes.set(key, { key, status, summary, trials: [] });
    return this.#causes.get(key);
  }
}
