const TIMEOUT_MS = 10000;

// The token lives as long as the tab, and travels only in a header.
export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (secret) => sessionStorage.setItem("token", secret),
  forget: () => sessionStorage.removeItem("token"),
};

// An error has a `status` only if cuKiln itself answered, and not a proxy in its place.
export async function call(path) {
  const headers = token.get() ? { Authorization: `Bearer ${token.get()}` } : {};
  const options = { headers, signal: AbortSignal.timeout(TIMEOUT_MS) };
  const reply = await fetch(`v1/dashboard/${path}`, options).catch(() => null);
  if (reply?.ok) return reply;
  const said = await reply?.json().catch(() => null);
  if (typeof said?.detail !== "string") throw new Error("The server does not answer.");
  throw Object.assign(new Error(said.detail), { status: reply.status });
}

export const get = async (path, query = "") => (await call(`${path}?${query}`)).json();
