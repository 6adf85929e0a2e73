const ROLL_DECAY_ANGLE = 0.3; // radians of orbit over which the first camera's roll falls to 1/e
const MAX_PIXEL_RATIO = 2; // higher is sharper on a phone, and slower

const getElement = (id) => document.getElementById(id);
const settings = JSON.parse(getElement("settings").textContent);

function setState(state, message) {
  document.body.dataset.state = state;
  getElement("status").textContent = message;
}

async function importRenderer() {
  try {
    const names = ["three", "three/addons/controls/OrbitControls.js", "@sparkjsdev/spark"];
    return await Promise.all(names.map((name) => import(name)));
  } catch (cause) {
    throw new Error("its renderer could not be downloaded from {{ cdn_url }}. Check the connection and reload", { cause });
  }
}

/** Scales the stored camera's image uniformly to fit inside the viewport, centred, as the poster is. */
function fitProjection(camera, width, height) {
  const stored = settings.camera;
  const zoom = Math.min(width / stored.width, height / stored.height);
  const offsetX = zoom * (stored.width / 2 - stored.cx);
  const offsetY = zoom * (stored.height / 2 - stored.cy);
  camera.setViewOffset(width, height, offsetX, offsetY, width, height);
  camera.fov = (2 * Math.atan(height / (2 * zoom * stored.fy)) * 180) / Math.PI;
  camera.aspect = (width * stored.fy) / (height * stored.fx);
  camera.updateProjectionMatrix();
}

async function startViewer() {
  const [THREE, { OrbitControls }, { SparkRenderer, SplatMesh }] = await importRenderer();
  const canvas = document.querySelector("canvas");
  const renderer = new THREE.WebGLRenderer({ canvas });
  const scene = new THREE.Scene();

  // OrbitControls keeps `orbitCamera` level. `camera` adds the stored camera's roll, which decays as the user orbits.
  const orbitCamera = new THREE.PerspectiveCamera();
  const camera = new THREE.PerspectiveCamera();
  orbitCamera.up.fromArray(settings.up);
  orbitCamera.position.fromArray(settings.camera.position);
  const controls = new OrbitControls(orbitCamera, canvas);
  controls.minDistance = 0.01 * controls.getDistance();
  controls.maxDistance = 100 * controls.getDistance();
  controls.listenToKeyEvents(window);
  const [right, down, forward] = settings.camera.camera_from_world.map((row) => new THREE.Vector3(...row));
  const storedRotation = new THREE.Quaternion().setFromRotationMatrix(
    new THREE.Matrix4().makeBasis(right, down.negate(), forward.negate()),
  );
  const storedRoll = orbitCamera.quaternion.clone().invert().multiply(storedRotation);
  const roll = storedRoll.clone();
  const previousRotation = orbitCamera.quaternion.clone();

  function updateCamera() {
    roll.slerp(new THREE.Quaternion(), -Math.expm1(-previousRotation.angleTo(orbitCamera.quaternion) / ROLL_DECAY_ANGLE));
    previousRotation.copy(orbitCamera.quaternion);
    camera.copy(orbitCamera).quaternion.multiply(roll);
    camera.updateMatrixWorld();
  }

  let isFrameRequested = false;
  function requestFrame() {
    if (isFrameRequested) return;
    isFrameRequested = true;
    requestAnimationFrame(() => {
      isFrameRequested = false;
      renderer.render(scene, camera);
    });
  }

  function resizeCanvas() {
    renderer.setDrawingBufferSize(innerWidth, innerHeight, Math.min(devicePixelRatio, MAX_PIXEL_RATIO));
    fitProjection(orbitCamera, innerWidth, innerHeight);
    updateCamera();
  }

  const uniforms = {
    nearDepth: { value: settings.near },
    flatCount: { value: settings.flatCount },
    isExact: { value: settings.isExact },
    isAntialiased: { value: settings.isAntialiased },
    filterVariance: { value: settings.filterVariance },
    alphaRange: { value: settings.alphaRange },
    colour2d: { value: settings.colour2d.map((value) => value / 255) },
    colour3d: { value: settings.colour3d.map((value) => value / 255) },
    showsDimension: { value: false },
  };
  const spark = new SparkRenderer({
    renderer,
    onDirty: requestFrame,
    accumExtSplats: true,
    enableLod: false,
    depthTest: false,
    sortRadial: settings.sortsByDistance,
    extraUniforms: uniforms,
    vertexShader: getElement("vertex-shader").textContent,
    fragmentShader: getElement("fragment-shader").textContent,
  });
  const fileBytes = await (await fetch(getElement("scene").textContent)).arrayBuffer();
  getElement("scene").remove();
  const splats = await new SplatMesh({ fileBytes, fileType: "spz", extSplats: true }).initialized;
  scene.add(spark, splats);
  resizeCanvas();
  await spark.update({ scene, camera });
  renderer.render(scene, camera);

  addEventListener("resize", () => {
    resizeCanvas();
    requestFrame();
  });
  controls.addEventListener("change", () => {
    updateCamera();
    requestFrame();
  });
  controls.addEventListener("start", () => setState("ready", ""));
  getElement("reset").addEventListener("click", () => {
    controls.reset();
    roll.copy(storedRoll);
    updateCamera();
    requestFrame();
  });
  getElement("dimension").addEventListener("click", ({ currentTarget }) => {
    const showsDimension = !uniforms.showsDimension.value;
    uniforms.showsDimension.value = showsDimension;
    currentTarget.setAttribute("aria-pressed", showsDimension);
    getElement("legend").hidden = !showsDimension;
    requestFrame();
  });
  canvas.addEventListener("webglcontextlost", () => {
    setState("failed", "This is a still image: the browser has reset its graphics. Reload the page.");
  });
  const isTouchScreen = matchMedia("(pointer: coarse)").matches;
  setState("ready", isTouchScreen ? "Drag to orbit, pinch to zoom" : "Drag to orbit, right-drag to pan, scroll to zoom");
}

setState("loading", "Loading…");
try {
  await startViewer();
} catch (error) {
  setState("failed", `This is a still image. The scene cannot start: ${error.message ?? error}`);
  throw error;
}
