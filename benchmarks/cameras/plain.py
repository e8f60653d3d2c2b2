"""What the service does for each frame, without Inferlane: `python plain.py MODEL SECONDS URL...`.

Each camera has a thread. Decoders, OpenCV and onnxruntime start no threads of their own, which costs the
least CPU. Planes are shrunk before they are converted. The script prints what it did, as JSON.
"""

import json
import sys
import threading
import time

import av
import cv2
import numpy as np
import onnxruntime

SIZE, MIN_SCORE, MAX_IOU = 320, 0.25, 0.45
# Each camera's rate. Two cores decode and detect 12 such cameras with time to spare.
FPS = 10


def prepare(frame):
    """A wide frame as a letterboxed tensor, with its scale and the height of the upper bar."""
    scale = SIZE / frame.width
    height = round(frame.height * scale)
    small = []
    for plane, shrink in zip(frame.planes, (1, 2, 2), strict=True):
        pixels = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
        small.append(cv2.resize(pixels, (SIZE // shrink, height // shrink)).ravel())
    rgb = cv2.cvtColor(np.concatenate(small).reshape(-1, SIZE), cv2.COLOR_YUV2RGB_I420)
    tensor, top = np.full((1, 3, SIZE, SIZE), 114 / 255, np.float32), (SIZE - height) // 2
    np.multiply(cv2.split(rgb), np.float32(1 / 255), out=tensor[0, :, top : top + height])
    return tensor, scale, top


def detect(session, frame):
    """Boxes in the frame's pixels, with their scores and classes."""
    tensor, scale, top = prepare(frame)
    [[output]] = session.run(None, {"images": tensor})
    scores = output[4:].max(axis=0)
    cells, scores = output[:, picked := scores >= MIN_SCORE].T, scores[picked]
    starts, sizes, classes = cells[:, :2] - cells[:, 2:4] / 2, cells[:, 2:4], cells[:, 4:].argmax(axis=1)
    kept = np.array(cv2.dnn.NMSBoxesBatched(np.hstack([starts, sizes]), scores, classes, 0, MAX_IOU), int)
    boxes = (np.hstack([starts, starts + sizes])[kept] - [0, top] * 2) / scale
    boxes = boxes.clip(0, [frame.width, frame.height] * 2)
    seen = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return boxes[seen], scores[kept][seen], classes[kept][seen]


def watch(url, session, box_counts, stopping):
    with av.open(url, options={"rtsp_transport": "tcp"}, timeout=20) as container:
        container.streams.video[0].thread_count = 1
        for frame in container.decode(video=0):
            box_counts.append(len(detect(session, frame)[0]))
            if stopping.is_set():
                return


def load(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def main(model, seconds, *urls):
    cv2.setNumThreads(0)
    session, counts, stopping = load(model), {url: [] for url in urls}, threading.Event()
    threads = [threading.Thread(target=watch, args=(url, session, counts[url], stopping)) for url in urls]
    for thread in threads:
        thread.start()
    while not all(counts.values()) and all(thread.is_alive() for thread in threads):
        time.sleep(0.1)

    def during(seconds):
        for each in counts.values():
            each.clear()
        time.sleep(seconds)
        return [count for each in counts.values() for count in each]

    # Frames pile up during start-up, and cost less in a burst than they do one at a time.
    while len(during(2)) > 1.05 * 2 * FPS * len(urls):
        pass
    started, boxes = time.process_time(), during(float(seconds))
    cpu_s = time.process_time() - started
    is_whole = all(thread.is_alive() for thread in threads)
    stopping.set()
    if not is_whole:
        sys.exit("a camera failed")
    print(json.dumps({"cpu_s": cpu_s, "frames": len(boxes), "boxes": sum(boxes)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
