"use strict";
// What all views share. Text reaches the page only as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

const add = (parent, ...description) => parent.appendChild(element(...description));

function addPicture(parent, url) {
  Object.assign(add(parent, "img"), { src: url, alt: "A picture" });
}

/** An error whose message is meant for the user. */
class Problem extends Error {}

function showProblem(text) {
  byId("problem").hidden = !text;
  byId("problem").firstElementChild.textContent = text;
}

function explained(error) {
  if (error instanceof Problem) return error.message;
  console.error(error);
  return "The page has failed. The browser's console has the cause.";
}

const reporting = (action) => async (...given) => {
  try {
    await action(...given);
  } catch (error) {
    if (error.name !== "AbortError") showProblem(explained(error));
  }
};

/** A seed may have more digits than a number keeps. */
function readJson(text) {
  const isRounded = (value, context) => context?.source && Number.isInteger(value) && !Number.isSafeInteger(value);
  return JSON.parse(text, (_, value, context) => (isRounded(value, context) ? JSON.rawJSON(context.source) : value));
}

function readObject(text, what) {
  let value;
  try {
    value = readJson(text.trim());
  } catch (error) {
    const place = error.message.match(/line \d+ column \d+/);
    throw new Problem(`${what} must be valid JSON.${place ? ` Look at ${place[0]}.` : ""}`);
  }
  if (!isObject(value)) throw new Problem(`${what} must be a JSON object, which begins with {.`);
  return value;
}

/** Keeps a value until the tab is closed. Returns whether there was room. */
function remember(name, value) {
  try {
    sessionStorage.setItem(location.pathname + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(location.pathname + name));
  } catch {
    return null;
  }
}
