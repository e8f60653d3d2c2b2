/* A light load generator for HTTP/1.1 and ZeroMQ on loopback: one thread, epoll, and requests made beforehand.
 *
 *     load [--streams] PORT CONNECTIONS SECONDS [SHARED_MEMORY]
 *
 * With --streams, each connection is one caller of a model that has state. The schedule then has a time for each
 * request. Request N goes on connection N % CONNECTIONS, once that connection's previous request has ended.
 *
 * It prints the CPU seconds that it used between the first request and the last answer.
 *
 * Its files are in the working folder. A list is a run of (uint64 length, bytes).
 *
 *     requests  in   A list of whole requests, sent in rotation.
 *     schedule  in   Send times, as doubles. If empty, each connection sends again when it is answered,
 *                    for SECONDS. A request that finds no free connection waits, and stays due at its time.
 *     payloads  in   With SHARED_MEMORY, a list of equal sizes. Connection N copies one into slot N of that
 *                    file before each send, and always sends request N.
 *     greeted   in   The descriptors, as ints, of connections on which ZeroMQ's handshake is done. If there are
 *                    any, they are used in place of PORT, and requests are Inferlane's. Each has a `seq` of
 *                    four bytes, which is overwritten. The status is 200, or 500 for an error.
 *     trace     out  Three doubles a request: when it was due, when it ended, and its status (0: cut off).
 *     answers   out  A list: the last response with status 200 to each request, or nothing.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

#define DRAIN_SECONDS 10
#define EVENTS 256

typedef struct { char *data; size_t size, room; } Bytes;
typedef struct { Bytes *items; size_t count; } List;
typedef struct { int fd, busy, blocked; size_t request, sent, expected; uint32_t seq; double due; Bytes response; } Connection;

static List requests, payloads;
static Bytes *answers;
static Connection *connections, **idle;
static size_t count, idle_count, issued;
static char *slots, **seqs;
static int *greeted;
static int port, poller, streams;
static double origin;
static FILE *trace;

static void need(int ok, const char *what) {
    if (!ok) { perror(what); exit(1); }
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9 - origin;
}

static Bytes map_file(const char *path, int sharing) {
    struct stat status;
    int fd = open(path, O_RDWR);
    need(fd >= 0 && !fstat(fd, &status), path);
    if (!status.st_size) return (Bytes){0};
    char *data = mmap(0, status.st_size, PROT_READ | PROT_WRITE, sharing | MAP_POPULATE, fd, 0);
    need(data != MAP_FAILED, path);
    return (Bytes){data, status.st_size, 0};
}

static List read_list(const char *path) {
    Bytes file = map_file(path, MAP_PRIVATE);
    List list = {0};
    for (uint64_t at = 0, size; at < file.size; at += 8 + size) {
        memcpy(&size, file.data + at, 8);
        need((list.items = realloc(list.items, (list.count + 1) * sizeof(Bytes))) != 0, path);
        list.items[list.count++] = (Bytes){file.data + at + 8, size, 0};
    }
    return list;
}

static void watch(Connection *c, int operation) {
    struct epoll_event event = {EPOLLIN | (c->blocked ? EPOLLOUT : 0), {.ptr = c}};
    need(!epoll_ctl(poller, operation, c->fd, &event), "epoll_ctl");
}

static void dial(Connection *c) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    c->fd = greeted ? greeted[c - connections] : socket(AF_INET, SOCK_STREAM, 0);
    need(c->fd >= 0 && (greeted || !connect(c->fd, (struct sockaddr *)&address, sizeof address)), "connect");
    setsockopt(c->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    c->blocked = 0;
    watch(c, EPOLL_CTL_ADD);
}

static void finish(Connection *c, int status) {
    fwrite((double[]){c->due, now(), status}, sizeof(double), 3, trace);
    if (status == 200) {
        Bytes spare = answers[c->request];
        answers[c->request] = c->response;
        c->response = spare;
    }
    c->busy = c->response.size = 0;
    c->seq++;
    if (!streams) idle[idle_count] = c;
    idle_count++;
}

static void redial(Connection *c) {
    need(!greeted, "the broker closed a connection");
    close(c->fd);
    if (c->busy) finish(c, 0);
    dial(c);
}

static void send_more(Connection *c) {
    Bytes *request = &requests.items[c->request];
    if (greeted) memcpy(seqs[c->request], &(uint32_t){htonl(c->seq)}, 4);
    ssize_t sent = send(c->fd, request->data + c->sent, request->size - c->sent, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN) { redial(c); return; }
    if (sent > 0) c->sent += sent;
    if (c->blocked != (c->sent < request->size)) {
        c->blocked = !c->blocked;
        watch(c, EPOLL_CTL_MOD);
    }
}

static void start(Connection *c, size_t request, double due) {
    idle_count--;
    c->request = request;
    c->busy = 1;
    c->due = due;
    c->sent = c->expected = 0;
    if (slots) {
        Bytes *payload = &payloads.items[c->request % payloads.count];
        memcpy(slots + c->request * payload->size, payload->data, payload->size);
    }
    send_more(c);
}

static void start_on_any(double due) {
    Connection *c = idle[idle_count - 1];
    start(c, slots ? (size_t)(c - connections) : issued % requests.count, due);
    issued++;
}

static size_t next_of_stream(Connection *c) {
    return c->seq * count + (c - connections);
}

/* With --streams, `issued` counts the requests that are due, whether or not their connection is free. */
static void continue_stream(Connection *c, double *times) {
    while (!c->busy && next_of_stream(c) < issued) start(c, next_of_stream(c), times[next_of_stream(c)]);
}

/* Once whole messages have come, an outcome among them ends the request. Heartbeats are dropped. */
static void read_parts(Connection *c) {
    Bytes *in = &c->response;
    size_t at = 0, size;
    int status = 0, more = 0;
    for (; at + 2 <= in->size; at += size) {
        unsigned char *part = (unsigned char *)in->data + at;
        size_t head = part[0] & 2 ? 9 : 2;
        if (at + head > in->size) return;
        size = 0;
        for (size_t i = 1; i < head; i++) size = size << 8 | part[i];
        if ((c->expected = (at += head) + size) > in->size) return;
        more = part[0] & 1;
        size_t header = size < 128 ? size : 128;
        if (!status && memmem(part + head, header, "\xa8" "outcomes", 9))
            status = memmem(part + head, header, "\xa5" "error", 6) ? 500 : 200;
    }
    if (more || at < in->size) return;
    if (status) finish(c, status);
    in->size = c->expected = 0;
}

static void receive(Connection *c) {
    Bytes *in = &c->response;
    size_t room = (c->expected > in->size ? c->expected : in->size) + 4096;
    if (in->room < room) need((in->data = realloc(in->data, in->room = room)) != 0, "realloc");
    ssize_t got = recv(c->fd, in->data + in->size, in->room - in->size, MSG_DONTWAIT);
    if (got < 0 && errno == EAGAIN) return;
    if (got <= 0 || !(c->busy || greeted)) { redial(c); return; }
    in->size += got;
    if (greeted) { read_parts(c); return; }
    if (!c->expected) {
        char *end = memmem(in->data, in->size, "\r\n\r\n", 4);
        if (!end) return;
        *end = 0;
        char *length = strcasestr(in->data, "\r\ncontent-length:");
        *end = '\r';
        errno = EPROTO;
        need(length != 0, "a response has no Content-Length");
        c->expected = end + 4 - in->data + atol(length + 17);
    }
    if (in->size < c->expected) return;
    finish(c, atoi(in->data + 9));
    if (c->blocked) redial(c); /* Refused before it was all sent. */
}

static void wake_at(int timer, double when) {
    when += origin;
    struct itimerspec alarm = {.it_value = {(time_t)when, (long)((when - (time_t)when) * 1e9)}};
    need(!timerfd_settime(timer, TFD_TIMER_ABSTIME, &alarm, 0), "timerfd_settime");
}

int main(int argc, char **argv) {
    if ((streams = argc > 1 && !strcmp(argv[1], "--streams"))) argc--, argv++;
    errno = EINVAL;
    need(argc == 4 || argc == 5, "usage: load [--streams] PORT CONNECTIONS SECONDS [SHARED_MEMORY]");
    size_t armed = SIZE_MAX;
    count = atol(argv[2]);
    double seconds = atof(argv[3]);
    Bytes schedule = map_file("schedule", MAP_PRIVATE);
    double *times = (double *)schedule.data;
    size_t planned = schedule.size / sizeof(double);
    port = atoi(argv[1]);
    requests = read_list("requests");
    need(!streams || planned == requests.count, "--streams needs a time for each request");
    greeted = (int *)map_file("greeted", MAP_PRIVATE).data;
    need((seqs = calloc(requests.count, sizeof *seqs)) != 0, "setting up");
    for (size_t i = 0; greeted && i < requests.count; i++) {
        need((seqs[i] = memmem(requests.items[i].data, requests.items[i].size, "\xa3" "seq\xce", 5)) != 0, "seq");
        seqs[i] += 5;
    }
    if (argc == 5) {
        payloads = read_list("payloads");
        slots = map_file(argv[4], MAP_SHARED).data;
    }
    answers = calloc(requests.count, sizeof *answers);
    connections = calloc(count, sizeof *connections);
    idle = calloc(count, sizeof *idle);
    need(answers && connections && idle && (trace = fopen("trace", "wb")), "setting up");
    setvbuf(trace, malloc(1 << 20), _IOFBF, 1 << 20);
    prctl(PR_SET_TIMERSLACK, 1);
    poller = epoll_create1(0);
    int timer = timerfd_create(CLOCK_MONOTONIC, 0);
    need(!epoll_ctl(poller, EPOLL_CTL_ADD, timer, &(struct epoll_event){EPOLLIN | EPOLLET, {0}}), "timer");
    while (idle_count < count) {
        idle[idle_count] = &connections[idle_count];
        dial(idle[idle_count++]);
    }

    clock_t cpu_before = clock();
    origin = now();
    for (double t; (t = now()) < seconds + DRAIN_SECONDS;) {
        while (streams && issued < planned && times[issued] <= t) continue_stream(&connections[issued++ % count], times);
        while (!streams && idle_count && (times ? issued < planned && times[issued] <= t : t < seconds))
            start_on_any(times ? times[issued] : now());
        if (idle_count == count && (times ? issued == planned : t >= seconds)) break;
        if ((streams || idle_count) && issued < planned && armed != issued) wake_at(timer, times[armed = issued]);
        struct epoll_event events[EVENTS];
        int ready = epoll_wait(poller, events, EVENTS, 100);
        for (int i = 0; i < ready; i++) {
            Connection *c = events[i].data.ptr;
            if (c && events[i].events & EPOLLOUT && c->blocked) send_more(c);
            if (c && events[i].events & ~EPOLLOUT) receive(c);
            if (c && streams) continue_stream(c, times);
        }
    }
    printf("%f\n", (double)(clock() - cpu_before) / CLOCKS_PER_SEC);
    for (Connection *c = connections; c < connections + count; c++) {
        if (c->busy) finish(c, 0);
        for (size_t i = next_of_stream(c); streams && i < issued; i += count)
            fwrite((double[]){times[i], now(), 0}, sizeof(double), 3, trace);
    }
    for (; issued < planned; issued++) fwrite((double[]){times[issued], now(), 0}, sizeof(double), 3, trace);

    FILE *out = fopen("answers", "wb");
    need(out != 0, "answers");
    for (size_t i = 0; i < requests.count; i++) {
        fwrite(&(uint64_t){answers[i].size}, 8, 1, out);
        if (answers[i].size) fwrite(answers[i].data, 1, answers[i].size, out);
    }
    need(!fclose(out) && !fclose(trace), "writing");
    return 0;
}
