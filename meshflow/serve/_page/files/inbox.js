// The calls that wait for this caller's answer, in anybody's run.

const PAGE = 100;
const LARGEST_PAGE = 1000;

export class Inbox {
  /** The oldest first, each as `GET /approvals` has it. */
  calls = [];
  hasMore = false;
  isLoaded = false;
  /** The error of the last request, if that failed. */
  error = null;
  #limit = PAGE;
  #version = 0;
  #workspace;

  constructor(workspace) {
    this.#workspace = workspace;
  }

  get canGrow() {
    return this.hasMore && this.#limit < LARGEST_PAGE;
  }

  grow() {
    this.#limit = LARGEST_PAGE;
    return this.poll();
  }

  async poll() {
    const { server, node, hooks } = this.#workspace;
    if (!(node.takes_answers && node.can_list)) return;
    const version = ++this.#version;
    const page = await server.approvals(this.#limit).catch((error) => ({ error }));
    if (version !== this.#version) return;
    this.error = page.error ?? null;
    if (!this.error) {
      Object.assign(this, { calls: page.approvals, hasMore: page.next !== null, isLoaded: true });
    }
    hooks.onChange();
  }

  /** `fields` are for `Server.answer`. Throws if the server did not take them. */
  async answer(call, fields) {
    try {
      await this.#workspace.server.answer(call.run_id, call.call_id, fields);
      this.calls = this.calls.filter((each) => keyOf(each) !== keyOf(call));
    } finally {
      this.#version++;
      this.#workspace.poll();
    }
  }
}

export const keyOf = (call) => `${call.run_id} ${call.call_id}`;
