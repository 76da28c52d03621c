// Calls the sidecar. Paths are relative, so that the dashboard also works below a proxy's prefix.

const TOKEN = "ckptd-token";
const PATIENCE_MS = 60_000;

export class Refusal extends Error {
  constructor(kind, message) {
    super(message);
    this.kind = kind;
  }
}

// For a `catch`: the error if the sidecar refused or was silent. Any other is a fault of this page.
export function refusal(error) {
  if (error instanceof Refusal) return error;
  throw error;
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const setToken = (token) => sessionStorage.setItem(TOKEN, token.trim().replace(/[^!-~]/g, "?"));
export const forgetToken = () => sessionStorage.removeItem(TOKEN);

// A tag for template strings, which escapes each value.
export const url = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

// With `json` it is a POST.
export async function call(path, { json, patience = PATIENCE_MS } = {}) {
  const headers = {
    ...(hasToken() && { Authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` }),
    ...(json && { "Content-Type": "application/json" }),
  };
  let reply, body;
  try {
    reply = await fetch(path, { method: json ? "POST" : "GET", headers, body: json && JSON.stringify(json), signal: AbortSignal.timeout(patience) });
    body = await reply.json();
  } catch {
    throw new Refusal("offline", reply ? `Something answered ${reply.status}, but not as ckptd.` : "No answer came.");
  }
  if (!reply.ok) throw new Refusal(body.error, body.message);
  return { body, total: Number(reply.headers.get("X-Total-Count")) };
}

export const get = async (path, options) => (await call(path, options)).body;
