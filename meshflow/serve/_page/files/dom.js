// Building and updating elements. Every string becomes a text node, and none is parsed.

export const byId = (id) => document.getElementById(id);

/** `selector` is a tag and its classes, as in "p.notice". A child may be `null`. */
export function element(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  if (classes.length) made.classList.add(...classes);
  made.append(...children.filter((child) => child !== null));
  return made;
}

// These three change nothing that is right already, which keeps the focus and the selection.

export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

export function setData(target, key, value) {
  if (target.dataset[key] !== value) target.dataset[key] = value;
}

export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) {
    if (!wanted.has(child)) child.remove();
  }
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** A browser takes the focus from an element that has become inert only at its next frame. */
export function holdsFocus(parent) {
  return parent.contains(document.activeElement) && !document.activeElement.closest("[inert]");
}

/** Not `disabled`, which would take the keyboard's focus from the button just pressed. */
export function setEnabled(button, isEnabled) {
  button.ariaDisabled = String(!isEnabled);
}

/** Returns a function that calls `make` once for each object that it is given. */
export function memoize(make) {
  const made = new WeakMap();
  return (key) => made.get(key) ?? made.set(key, make(key)).get(key);
}

/** For items that come anew with each answer of the server. It forgets those that have gone. */
export class KeyedViews {
  #views = new Map();
  #keyOf;
  #make;

  constructor(keyOf, make) {
    this.#keyOf = keyOf;
    this.#make = make;
  }

  /** Returns a view for each of `items`, which has been given its item and `more` to `update`. */
  update(items, ...more) {
    const views = new Map();
    for (const item of items) {
      const key = this.#keyOf(item);
      views.set(key, this.#views.get(key) ?? this.#make(item));
      views.get(key).update(item, ...more);
    }
    this.#views = views;
    return [...views.values()];
  }
}

/** Ctrl+Enter, or Cmd+Enter, in any of its boxes submits `form` too. */
export function onSubmit(form, submit) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    submit();
  });
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey) || event.isComposing) return;
    event.preventDefault();
    submit();
  });
}

/** Text that only grows. Whole lines go in blocks that the browser need not lay out again. */
export class GrowingText {
  #length = 0;
  #lastLine = null;

  constructor(selector) {
    this.element = element(selector);
  }

  update(text) {
    if (text.length === this.#length) return;
    const added = text.slice(this.#length);
    const cut = added.lastIndexOf("\n") + 1;
    this.#length = text.length;
    this.#append(added.slice(0, cut));
    if (cut) this.#lastLine = null;
    this.#append(added.slice(cut));
  }

  #append(text) {
    if (!text) return;
    if (!this.#lastLine) {
      this.#lastLine = new Text();
      this.element.append(element("div", { dir: "auto" }, this.#lastLine));
    }
    this.#lastLine.appendData(text);
  }
}
