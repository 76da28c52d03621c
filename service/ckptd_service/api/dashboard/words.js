// Numbers, times and names as people read them.

export const whole = (number) => number.toLocaleString("en-US");
export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

// Only a fraction is ever rounded. Metrics that are not finite arrive as strings.
export function metric(value) {
  if (typeof value !== "number") return value;
  if (Math.abs(value) >= 1e21 || (value !== 0 && Math.abs(value) < 1e-3)) return Number(value.toPrecision(5)).toExponential();
  return value.toLocaleString("en-US", Math.abs(value) >= 1e4 ? { maximumFractionDigits: 1 } : { maximumSignificantDigits: 5 });
}

// For an axis, which has little room.
export const rough = (value) => (Math.abs(value) >= 1e7 ? value.toExponential(2) : metric(Math.abs(value) >= 1e3 ? Math.round(value) : Number(value.toPrecision(3))));

export const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
export const sentence = (text) => text && text[0].toUpperCase() + text.slice(1);

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  const minutes = Math.floor(seconds / 60);
  if (minutes < 1) return `${Math.max(0, Math.floor(seconds))} s`;
  if (minutes < 60) return `${minutes} min`;
  if (minutes < 48 * 60) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return `${Math.floor(minutes / 60 / 24)} days`;
}

// By the sidecar's clock, as the browser's may be off.
export const since = (status, time) => duration((Date.parse(status.time) - Date.parse(time)) / 1000);

// Swedish dates are ISO's, in local time.
export const moment = (time) => (time ? new Date(time).toLocaleString("sv-SE") : "");

export function listing(items, shown = 6, type = "conjunction") {
  const rest = items.length > shown ? [`${whole(items.length - shown)} more`] : [];
  return new Intl.ListFormat("en", { type }).format([...items.slice(0, shown).map(String), ...rest]);
}

// The two ends of what was typed as a range of steps, if it is one.
export function stepRange(typed) {
  const [, from, to] = typed.replace(/[,_\s]/g, "").match(/^(\d*)(?:-|–|\.\.|to)(\d*)$/) ?? [];
  return from !== undefined && [Number(from), Number(to || Infinity)];
}

export const attemptOf = (id) => id.slice(0, 15);
export const stepOf = (id) => Number(id.slice(16, 28));
