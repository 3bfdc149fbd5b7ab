// The class behind `useChat`, in the version that the script's second argument names.

import assert from "node:assert/strict";
import { options, url } from "./desk.mjs";

export const ai = await import(options[0]);

export class Chat extends ai.AbstractChat {
  constructor(id, { messages = [], body = {}, ...more } = {}) {
    const state = {
      messages: structuredClone(messages),
      status: "ready",
      pushMessage: (message) => state.messages.push(message),
      popMessage: () => state.messages.pop(),
      replaceMessage: (index, message) => state.messages.splice(index, 1, message),
      snapshot: structuredClone,
    };
    super({
      id,
      state,
      transport: new ai.DefaultChatTransport({ api: `${url}/vercel`, body }),
      sendAutomaticallyWhen: ai.lastAssistantMessageIsCompleteWithApprovalResponses,
      onError: (error) => assert.fail(error),
      ...more,
    });
  }

  get texts() {
    return this.messages.map(({ parts }) => parts.map((part) => part.text ?? "").join(""));
  }

  get calls() {
    return this.lastMessage.parts.filter(ai.isToolUIPart);
  }
}
