// The form that appears when the server asks for a token.

import { byId, setText } from "./dom.js";

export class TokenForm {
  constructor(onToken) {
    byId("login").addEventListener("submit", (event) => {
      event.preventDefault();
      byId("token").select();
      onToken(byId("token").value);
    });
  }

  get isShown() {
    return !byId("login").hidden;
  }

  /** `hadOne` says whether the request that was refused had a token. */
  show(hadOne) {
    const wrong = "That token is wrong. Enter it again, without any quotes around it.";
    setText(byId("login-prompt"), hadOne ? wrong : "This server needs a token.");
    if (this.isShown) return; // the reader may be typing one
    byId("login").hidden = false;
    byId("token").select();
    byId("token").focus();
  }

  hide() {
    byId("login").hidden = true;
  }
}
