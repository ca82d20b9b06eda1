// The state that survives a reload of one tab. The messages themselves are on the server.

/**
 * @typedef {object} TabState
 * @property {string} [ownerDigest] The user to whom `draft` and `unconfirmedQuestions` belong.
 * @property {string} [conversationId]
 * @property {string} [draft] The text in the composer.
 * @property {{id: string, conversationId: string, text: string}[]} [unconfirmedQuestions] The messages that the server
 *   may not have received.
 */

/** Return the TabState of the element for `endpoint`. It is empty if the browser denies access to the storage. */
export function loadTabState(endpoint) {
  try {
    return JSON.parse(sessionStorage.getItem(`sse-chat ${endpoint}`)) ?? {};
  } catch {
    return {};
  }
}

/** Save `state` for `endpoint`. If it exceeds the browser's quota, save only the conversation's id. */
export function saveTabState(endpoint, state) {
  for (const candidate of [state, { conversationId: state.conversationId }]) {
    try {
      sessionStorage.setItem(`sse-chat ${endpoint}`, JSON.stringify(candidate));
      return;
    } catch {
      continue;
    }
  }
}
