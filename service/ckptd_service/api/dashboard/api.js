// Calls REST. Paths are relative, so that the dashboard also works below a proxy's prefix.

const TOKEN = "ckptd-token";
const PATIENCE_MS = 60_000;

export class Refusal extends Error {
  constructor(kind, message) {
    super(message);
    this.kind = kind;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const setToken = (token) => sessionStorage.setItem(TOKEN, token.trim().replace(/[^!-~]/g, "?"));

async function call(path, query, patience) {
  const headers = hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` } : {};
  let reply, body;
  try {
    reply = await fetch(`${path}?${new URLSearchParams(query)}`, { headers, signal: AbortSignal.timeout(patience) });
    body = await reply.json();
  } catch {
    throw new Refusal("offline", reply ? `Something answered ${reply.status}, but not as ckptd.` : "No answer came.");
  }
  if (!reply.ok) throw new Refusal(body.error, body.message);
  return { body, headers: reply.headers };
}

export const get = async (path, patience = PATIENCE_MS) => (await call(path, {}, patience)).body;

export async function pages(path, query, count) {
  const items = [];
  let next = query, total;
  for (let page = 0; next && page < count; page++) {
    const { body, headers } = await call(path, next, PATIENCE_MS);
    items.push(...body);
    total = Number(headers.get("X-Total-Count"));
    next = headers.get("Link")?.match(/^<\?(.*)>/)?.[1];
  }
  return { items, total, more: Boolean(next) };
}
