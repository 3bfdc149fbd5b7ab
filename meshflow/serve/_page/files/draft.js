// The text and the files of a conversation's next message. The tab keeps them through a reload.

import { isPhoto, SIDES, scaledDown } from "./photos.js";
import { draftFiles, newId, tabStorage } from "./storage.js";
import { size, sizes, unmasked } from "./words.js";

/** A body has this much besides its files, which are a third larger in base64. */
const OTHER_BYTES = 1000;
const roomIn = (bodyBytes) => Math.floor((bodyBytes - OTHER_BYTES) * 0.75);

const sizeOf = (attachments) => attachments.reduce((sum, { file }) => sum + (file?.size ?? 0), 0);

export class Draft {
  /** Each has an `id`, a `name`, the `original` and the `file` to send. Both are `null` if lost. */
  attachments;
  #name;
  #text;
  #onChange;
  #limit = Number.POSITIVE_INFINITY;
  #ready;

  /** `onChange` is called when its files have changed. */
  constructor(name, onChange) {
    this.#name = name;
    this.#onChange = onChange;
    this.#text = tabStorage.get(this.#key("task"));
    this.attachments = JSON.parse(tabStorage.get(this.#key("files")) || "[]");
    this.#ready = Promise.all(
      this.attachments.map(async (each) => {
        each.original = each.file = await draftFiles.get(each.id);
      }),
    );
    this.#changed();
  }

  get text() {
    return this.#text;
  }

  set text(text) {
    this.#text = text;
    tabStorage.set(this.#key("task"), text);
  }

  /** Why its files cannot be sent as they are, or "". */
  get problem() {
    const lost = this.attachments.find(({ file }) => file === null);
    if (lost) return `${unmasked(lost.name)} was not kept. Remove it, and attach it again.`;
    const [bytes, room] = [sizeOf(this.attachments), roomIn(this.#limit)];
    if (bytes <= room) return "";
    const large = this.attachments.find(({ file }) => file?.size > room);
    const [given, most] = sizes(large?.file.size ?? bytes, room);
    return (
      `${large ? `${unmasked(large.name)} is` : "These files come to"} ${given}, and a message has ` +
      `room for ${most} of files: the server takes ${size(this.#limit)}, and a file grows by a ` +
      `third when it is sent. Remove ${large ? "it" : "one"} to go on.`
    );
  }

  /** `limit` is the server's, for a whole body. */
  fitInto(limit) {
    this.#limit = limit;
    this.#changed();
  }

  attach(files) {
    for (const file of files) {
      this.attachments.push({ id: newId(), name: file.name, original: file, file });
      draftFiles.put(this.attachments.at(-1).id, file);
    }
    this.#changed();
  }

  detach(...gone) {
    this.attachments = this.attachments.filter((each) => !gone.includes(each));
    for (const { id } of gone) draftFiles.delete(id);
    this.#changed();
  }

  /** Puts a message that was not sent before its own text. A file may be only a summary. */
  prepend(text, files) {
    this.text = [text, this.text].filter((each) => each.trim()).join("\n\n");
    for (const { name, data } of files) {
      if (data === undefined)
        this.attachments.push({ id: newId(), name, original: null, file: null });
    }
    this.attach(files.filter(({ data }) => data !== undefined).map(decoded));
  }

  /** Takes over all that `other` has. */
  absorb(other) {
    this.prepend(other.text, []);
    this.attachments.push(...other.attachments.splice(0));
    this.#ready = Promise.all([this.#ready, other.#ready]);
    other.text = "";
    other.#changed();
    this.#changed();
  }

  /** Returns its attachments, and their files as a request has them. Throws its `problem`. */
  async read() {
    for (let ready = null; ready !== this.#ready; await ready) ready = this.#ready;
    if (this.problem) throw new Error(this.problem);
    const attachments = [...this.attachments];
    return { attachments, files: await Promise.all(attachments.map(({ file }) => encoded(file))) };
  }

  #key(part) {
    return `draft ${part} ${this.#name}`.trim();
  }

  #changed() {
    const names = this.attachments.map(({ id, name }) => ({ id, name }));
    tabStorage.set(this.#key("files"), names.length ? JSON.stringify(names) : "");
    const ready = this.#ready.then(() => this.#fitPhotos());
    this.#ready = ready;
    ready.then(() => ready === this.#ready && this.#onChange());
  }

  /** Photos are scaled down only as far as they must be, and not if that cannot be enough. */
  async #fitPhotos() {
    const room = roomIn(this.#limit);
    const photos = this.attachments.filter(({ original }) => original && isPhoto(original));
    for (const photo of photos) photo.file = photo.original;
    if (sizeOf(this.attachments) - sizeOf(photos) > room) return;
    for (const side of SIDES) {
      for (const photo of photos.toSorted((one, other) => other.file.size - one.file.size)) {
        if (sizeOf(this.attachments) <= room) return;
        photo.scaled ??= {};
        photo.scaled[side] ??= await scaledDown(photo.original, side);
        if (photo.scaled[side]?.size < photo.file.size) photo.file = photo.scaled[side];
      }
    }
  }
}

/** The server goes by the name's suffix where the browser knows no type. */
function encoded(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onerror = () => reject(new Error(`${unmasked(file.name)} cannot be read.`));
    reader.onload = () => {
      const data = reader.result.split(";base64,")[1] ?? "";
      const type = file.type || "application/octet-stream";
      resolve({ name: file.name, media_type: type, size: file.size, data });
    };
    reader.readAsDataURL(file);
  });
}

const decoded = ({ name, media_type: type, data }) =>
  new File([Uint8Array.from(atob(data), (byte) => byte.charCodeAt(0))], name, { type });
