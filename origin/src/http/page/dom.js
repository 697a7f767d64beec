// Incremental DOM updates, so that the text selection survives and a screen reader announces only changes.

/** @param {string} selector */
export function findElement(selector) {
  const found = document.querySelector(selector);
  if (!found) throw new Error(`the page has no ${selector}`);
  return found;
}

/**
 * @param {Element} element
 * @param {Cell} cell
 */
export function renderCell(element, cell) {
  const [text, className] = typeof cell === "string" ? [cell, ""] : cell;
  if (element.textContent !== text) element.textContent = text;
  if (element.className !== className) element.className = className;
}

/**
 * Rows stay as they are while text in them is selected, since a list may change its order.
 * @param {string} selector
 * @param {Cell[][]} rows
 */
export function showRows(selector, rows) {
  const body = /** @type {HTMLTableSectionElement} */ (findElement(selector));
  const selection = getSelection();
  if (selection && !selection.isCollapsed && body.contains(selection.anchorNode)) return;
  while (body.rows.length > rows.length) body.deleteRow(-1);
  for (const [rowIndex, cells] of rows.entries()) {
    const row = body.rows[rowIndex] ?? body.insertRow();
    for (const [column, cell] of cells.entries()) renderCell(row.cells[column] ?? row.insertCell(), cell);
  }
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 */
export function createSvgElement(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.textContent = text;
  return element;
}
