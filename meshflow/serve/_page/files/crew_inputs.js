// The fields for a Crew's inputs other than `task`. They stay filled from one run to the next.

import { byId, element, setChildren } from "./dom.js";
import { tabStorage } from "./storage.js";
import { button } from "./widgets.js";

export class CrewInputs {
  /** Each is a name and its box. */
  fields;
  #key;
  /** The inputs of runs that were not started, for which the fields had no room. */
  #returned;

  constructor(node) {
    const names = node.inputs?.filter((name) => name !== "task") ?? [];
    this.#key = `inputs ${node.conversation}`;
    const { values = [], returned = [] } = JSON.parse(tabStorage.get(this.#key) || "{}");
    this.#returned = returned;
    this.fields = names.map((name, index) => {
      const box = element("textarea", { rows: 1, dir: "auto", value: values[index] ?? "" });
      box.addEventListener("input", () => this.#save());
      return [name, box];
    });
    const labels = this.fields.map(([name, box]) => element("label", {}, name, box));
    setChildren(byId("inputs"), labels);
    byId("crew").hidden = !names.length;
    this.#showReturned();
  }

  takeBack(inputs) {
    const values = this.fields.map(([name]) => inputs[name] ?? "");
    if (this.fields.every(([, box], index) => box.value.trim() === values[index])) return;
    this.#returned.unshift(values);
    this.#save();
    this.#showReturned();
    byId("crew").open = true;
  }

  #use(values) {
    this.#returned = this.#returned.filter((each) => each !== values);
    for (const [index, [, box]] of this.fields.entries()) box.value = values[index];
    this.#save();
    this.#showReturned();
    this.fields[0][1].focus();
  }

  #showReturned() {
    const itemOf = (values) =>
      element(
        "li",
        {},
        button("button.quiet", `Not run: ${values.join(", ")}`, () => this.#use(values)),
      );
    setChildren(byId("returned"), this.#returned.map(itemOf));
  }

  #save() {
    const values = this.fields.map(([, box]) => box.value);
    tabStorage.set(this.#key, JSON.stringify({ values, returned: this.#returned }));
  }
}
