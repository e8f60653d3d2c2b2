"""What the service does for each frame, without Inferlane: `python plain.py MODEL URL...`.

Each camera has a thread. Decoders, OpenCV and onnxruntime start no threads of their own, which costs the
least CPU. Planes are shrunk before they are converted. For each line that it reads, the script prints
what it has done since the last, as JSON.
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


def watch(url, session, box_counts):
    with av.open(url, options={"rtsp_transport": "tcp"}, timeout=20) as container:
        container.streams.video[0].thread_count = 1
        for frame in container.decode(video=0):
            box_counts.append(len(detect(session, frame)[0]))


def load(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def main(model, *urls):
    cv2.setNumThreads(0)
    session, counts = load(model), {url: [] for url in urls}
    threads = [threading.Thread(target=watch, args=(url, session, counts[url]), daemon=True) for url in urls]
    for thread in threads:
        thread.start()
    while not all(counts.values()) and all(thread.is_alive() for thread in threads):
        time.sleep(0.1)
    for _ in sys.stdin:
        if not all(thread.is_alive() for thread in threads):
            sys.exit("a camera failed")
        boxes = [each.pop() for each in counts.values() for _ in range(len(each))]
        print(json.dumps({"frames": len(boxes), "boxes": sum(boxes)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
