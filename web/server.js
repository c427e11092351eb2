// The pack's routes, which nodes/routes.py serves.
import { api } from "../../scripts/api.js";

const route = (path, query) => `/flux2_trainer/${path}?${new URLSearchParams(query)}`;

export const addressOf = (path, query) => api.apiURL(route(path, query));

export async function callServer(path, query, options) {
  const response = await api.fetchApi(route(path, query), options);
  const answer = await response.json().catch(() => ({ error: `${response.status} ${response.statusText}` }));
  if (answer.error) throw new Error(answer.error);
  return answer;
}
