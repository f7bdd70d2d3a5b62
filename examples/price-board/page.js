// What the parts of the page share.

import { Decimal } from "../../clients/js/millrace.js";

/**
 * @param {string} selector
 * @param {ParentNode} parent
 */
export function find(selector, parent = document) {
  const element = parent.querySelector(selector);
  if (!(element instanceof HTMLElement || element instanceof SVGElement)) throw new Error(`the page has no ${selector}`);
  return element;
}

/** @param {unknown} value A number, which is shown with the digits that it was sent with. */
export function digits(value) {
  return typeof value === "number" || typeof value === "bigint" || value instanceof Decimal ? String(value) : "–";
}

/** @param {unknown} flag An extension, which may have come as a string. */
export function isSet(flag) {
  return String(flag) === "true";
}
