// The one read-out that follows the pointer, or the cursor under the keyboard.

import { fill, h, swatch } from "../dom.js";

const element = h("div", { class: "tooltip", role: "status", hidden: true });

/**
 * @param {HTMLElement} surface of the chart, which `x` and `y` are measured from
 * @param {import("./chart.js").Tip | undefined} tip @param {number} x @param {number} y
 * @param {boolean} spoken whether screen readers announce it
 */
export function showTip(surface, tip, x, y, spoken = false) {
  if (!tip) return hideTip();
  // A modal dialog covers everything outside itself.
  const parent = surface.closest("dialog, main") ?? document.body;
  if (element.parentNode !== parent) parent.append(element);
  element.setAttribute("aria-live", spoken ? "polite" : "off");
  element.hidden = false;
  fill(
    element,
    h("strong", {}, tip.title),
    ...tip.rows.flatMap((row) => [
      h("span", {}, row.color && swatch(row.color), row.name),
      h("span", { class: "value" }, row.value),
    ]),
    ...(tip.notes ?? []).map((note) => h("p", {}, note)),
  );
  const box = surface.getBoundingClientRect();
  const { offsetWidth: width, offsetHeight: height } = element;
  const fits = box.left + x + 16 + width < document.documentElement.clientWidth;
  const left = Math.max(box.left + x + (fits ? 14 : -14 - width), 4);
  const top = Math.max(Math.min(box.top + y + 12, window.innerHeight - height - 4), 4);
  element.style.transform = `translate(${Math.round(left)}px, ${Math.round(top)}px)`;
}

export function hideTip() {
  element.hidden = true;
}

window.addEventListener("scroll", hideTip, { passive: true });
