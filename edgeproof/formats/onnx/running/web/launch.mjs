// node launch.mjs JOB REPORT: run probe.mjs here, or in a headless browser if the job names one.
// The report has `error` if the model failed, and `fault` if anything else did.
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

import { attempt } from "./probe.mjs";

const FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update"];
const WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"];

const [jobPath, reportPath] = process.argv.slice(2);
const { packages, folder, browser, url, threads, request } = JSON.parse(readFileSync(jobPath));
const load = (path) => import(pathToFileURL(join(packages, "node_modules", path)));

// The caller holds stdin open. If it dies, so do we, and Playwright takes the browser with us.
process.stdin.on("end", () => process.exit(1)).resume();

async function inNode() {
  const transformers = await load("@huggingface/transformers/dist/transformers.node.mjs");
  transformers.env.allowRemoteModels = transformers.env.useFSCache = false;
  writeFileSync(reportPath, ""); // From here on, a crash is the model's.
  const report = await attempt(transformers, folder, request);
  return { version: process.versions.node, ...report };
}

async function inBrowser() {
  const { chromium } = await load("playwright-core/index.mjs");
  const args = request.options.device === "webgpu" ? [...FLAGS, ...WEBGPU] : FLAGS;
  const session = await chromium.launch({ executablePath: browser, args });
  try {
    const page = await session.newPage();
    page.on("console", (message) => console.error(message.text()));
    await page.goto(`${url}blank.html`);
    // A string, since Playwright passes objects through a much slower serialiser.
    const report = await page.evaluate(
      async ([request, threads]) => {
        const { library } = await import("/library.mjs");
        const { attempt } = await import("/probe.mjs");
        const { leastDevice } = await import("/webgpu.mjs");
        const gpu = request.options.device === "webgpu" ? leastDevice() : {};
        const report = await attempt(library(threads), "model", request);
        return JSON.stringify({ ...report, ...gpu });
      },
      [request, threads],
    );
    return { version: session.version(), ...JSON.parse(report) };
  } finally {
    await session.close();
  }
}

const report = await (browser ? inBrowser() : inNode()).catch((error) => ({
  fault: String(error?.message ?? error).split("\n")[0].replace(/^\w+\.\w+: /, ""),
}));
writeFileSync(reportPath, JSON.stringify(report));
process.stdin.destroy();
