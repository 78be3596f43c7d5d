// The token lives as long as the tab, and travels only in a header.
export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (secret) => sessionStorage.setItem("token", secret),
  forget: () => sessionStorage.removeItem("token"),
};

export async function call(path) {
  const headers = token.get() ? { Authorization: `Bearer ${token.get()}` } : {};
  const reply = await fetch(`v1/${path}`, { headers, signal: AbortSignal.timeout(15000) });
  if (reply.ok) return reply;
  const { detail } = await reply.json().catch(() => ({ detail: reply.statusText }));
  throw Object.assign(new Error(detail), { status: reply.status });
}

export const get = async (path) => (await call(path)).json();

// Null where the page can do without: this role may not see it, or it is gone.
export const getIfAble = (path) =>
  get(path).catch((error) => ([403, 404].includes(error.status) ? null : Promise.reject(error)));
