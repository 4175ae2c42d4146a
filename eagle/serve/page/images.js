// The images that wait to be sent with the next message. Each is kept as a data: URL of its file.

import { byId, element } from "./dom.js";

let attached = [];

export function attachedImages() {
  return attached;
}

// Replaces the waiting images, and shows each as a button that removes it.
export function setAttachedImages(urls) {
  attached = urls;
  const buttons = urls.map((url, index) => {
    const button = element("button", "attached");
    button.type = "button";
    button.title = "Remove this image";
    button.append(imageView(url, `Remove image ${index + 1}`));
    button.addEventListener("click", () => setAttachedImages(attached.toSpliced(index, 1)));
    return button;
  });
  byId("attached").replaceChildren(...buttons);
}

export function imageView(url, description) {
  const view = element("img", "image");
  view.src = url;
  view.alt = description;
  return view;
}

// Returns a user's message as OpenAI's API takes it.
export function userMessage(text, imageUrls) {
  if (!imageUrls.length) return { role: "user", content: text };
  const images = imageUrls.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: [...images, { type: "text", text }] };
}

// Lets the user choose or paste images. `onError` is called if a file cannot be read.
export function listenForImages(onError) {
  const fileInput = byId("image-files");
  byId("attach").addEventListener("click", () => fileInput.click());
  fileInput.addEventListener("change", () => {
    attach([...fileInput.files]).catch(onError);
    fileInput.value = ""; // The same file may then be chosen again.
  });
  byId("prompt").addEventListener("paste", (event) => {
    if (!byId("attach").hidden) attach([...event.clipboardData.files]).catch(onError);
  });
}

async function attach(files) {
  const urls = await Promise.all(files.map(asDataUrl));
  setAttachedImages([...attached, ...urls]);
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
}
