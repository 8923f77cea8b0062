// The HTTP client for the service that the page came from, under whatever prefix it is mounted.

const base = new URL(location.pathname.replace(/\/?$/, "/"), location.origin);
const TOKEN_KEY = `aiotune token ${base.pathname}`;
const TIMEOUT_MS = 20_000;

let token = null;

export class HttpError extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const hasToken = () => token !== null;

/** Keeps the token until the tab closes, or, where storage is blocked, until the page is left. */
export function setToken(text) {
  token = text;
  try {
    sessionStorage.setItem(TOKEN_KEY, text);
  } catch {}
}

export function restoreToken() {
  try {
    token ??= sessionStorage.getItem(TOKEN_KEY);
  } catch {}
}

export const get = (path, query = {}) => call("GET", `${path}?${new URLSearchParams(query)}`);

/** `body` is JSON text. */
export const post = (path, body) => call("POST", path, body);

async function call(method, path, body) {
  // No header can carry other characters, and no token has them.
  if (token !== null && /[^\x20-\x7e]/.test(token))
    throw new HttpError(401, "That is not a token.");
  const headers = {};
  if (token !== null) headers.Authorization = `Bearer ${token}`;
  if (body !== undefined) headers["Content-Type"] = "application/json";
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch(new URL(path, base), { method, headers, body, signal });
  if (response.ok) return response.json();
  const { detail } = await response.json().catch(() => ({}));
  const text = typeof detail === "string" ? detail : `The service answered ${response.status}.`;
  throw new HttpError(response.status, text);
}

/** Whether a request failed because the service was away: a proxy answers for it with a 5xx. */
export const isUnanswered = (error) => !(error instanceof HttpError) || error.status > 500;

export const errorMessage = (error) =>
  error instanceof HttpError ? error.message : "The service cannot be reached.";
