// Scales a photo down, so that it fits into a message.

/** The longest sides to try, in pixels. Providers scale a larger image down to about the first. */
export const SIDES = [2560, 1600, 1024];

const QUALITY = 0.85;

export const isPhoto = (file) => /^image\/(jpeg|png|webp|avif|hei[cf])$/.test(file.type);

/** Returns a JPEG, or `null` if the browser cannot read that image. */
export async function scaledDown(file, side) {
  try {
    const image = await createImageBitmap(file); // which turns it as its EXIF data says
    const scale = Math.min(side / Math.max(image.width, image.height), 1);
    const [width, height] = [image.width, image.height].map((each) => Math.ceil(each * scale));
    const canvas = new OffscreenCanvas(width, height);
    const context = canvas.getContext("2d");
    context.fillStyle = "white"; // a JPEG has no transparency
    context.fillRect(0, 0, width, height);
    context.imageSmoothingQuality = "high";
    context.drawImage(image, 0, 0, width, height);
    image.close();
    const blob = await canvas.convertToBlob({ type: "image/jpeg", quality: QUALITY });
    return new File([blob], `${file.name.replace(/\.\w+$/, "")}.jpg`, { type: blob.type });
  } catch {
    return null;
  }
}
