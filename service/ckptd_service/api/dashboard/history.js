// One run's checkpoints. The outline names all of them at once; their rows follow, and only new ones are fetched.

import { get, url } from "./api.js";
import { stepOf } from "./words.js";

const ROWS_AT_ONCE = 1000;
// After this the outline is refreshed, so that a long run's newest news does not wait for its oldest rows.
const READING_MS = 5000;

export class History {
  // The sidecar's last answer, and the outline that it has left out if that is unchanged.
  view = null;
  outline = null;
  // Oldest first. It is a new array whenever anything in it has changed.
  checkpoints = [];
  #rows = new Map();

  constructor(name) {
    this.name = name;
  }

  get unread() {
    return this.checkpoints.filter((checkpoint) => !checkpoint.isRead).length;
  }

  async refresh(onProgress) {
    const before = this.view, view = await get(url`dashboard/runs/${this.name}?version=${before?.version ?? ""}`);
    Object.assign(this, { view, outline: view.outline ?? this.outline });
    const marks = ({ damaged, outlook }) => JSON.stringify([damaged, outlook.healthy?.id]);
    if (view.outline || marks(view) !== marks(before)) this.#merge();
    for (let range, until = Date.now() + READING_MS; Date.now() < until && (range = this.#nextRange()).length; ) {
      onProgress();
      const { checkpoints, stale } = await get(url`dashboard/runs/${this.name}/rows?first=${range[0][0]}&last=${range.at(-1)[0]}`);
      const found = new Map(checkpoints.map((checkpoint) => [checkpoint.id, checkpoint]));
      for (const [id, , , revision] of range) {
        // What an outage has left out must not replace what is known.
        const row = stale && !found.get(id)?.saved_at ? this.#rows.get(id)?.row : found.get(id);
        this.#rows.set(id, { row, revision, stale });
      }
      this.#merge();
      if (stale && !view.stale) break;
    }
  }

  // The newest stretch of the outline in which rows are missing or out of date.
  #nextRange() {
    const all = this.outline.checkpoints;
    const isDue = ([id, , , revision]) => {
      const known = this.#rows.get(id);
      return known?.revision !== revision || (known.stale && !this.view.stale);
    };
    const last = all.findLastIndex(isDue);
    return last < 0 ? [] : all.slice(Math.max(all.findIndex(isDue), last + 1 - ROWS_AT_ONCE), last + 1);
  }

  #merge() {
    const { checkpoints, tags, latest, best } = this.outline, tagsOf = new Map(), rows = new Map();
    for (const [tag, id] of Object.entries(tags)) tagsOf.set(id, [...(tagsOf.get(id) ?? []), tag]);
    this.checkpoints = checkpoints.map(([id, status, abandoned]) => {
      const known = this.#rows.get(id), row = known?.row;
      if (known) rows.set(id, known);
      const problem = this.view.damaged[id] ?? row?.problem?.message;
      return {
        aliases: [], metrics: {}, findings: [], ...row,
        id, abandoned, problem, step: stepOf(id), isRead: Boolean(row), tags: tagsOf.get(id) ?? [],
        status: status === "durable" && (id in this.view.damaged || row?.status === "failed") ? "damaged" : status,
        titles: [id === latest && "latest", id === best && "best", id === this.view.outlook.healthy?.id && "healthy"].filter(Boolean),
      };
    });
    this.#rows = rows;
  }
}
