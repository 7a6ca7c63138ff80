/* A software ConnectX or EFA behind the libibverbs ABI, for testing without hardware.
 *
 * It is written in C against the system's verbs.h, so that it shares nothing with the driver that it
 * tests: not its bindings, its parser or its hash. One lock guards everything. */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <net/if.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <infiniband/verbs.h>
#undef ibv_query_port
#undef ibv_reg_mr

#define EXPORT __attribute__((visibility("default")))
/* The object whose `field` is at `pointer`. */
#define OWNER(type, field, pointer) ((type *)((char *)(pointer) - offsetof(type, field)))
#define EACH(type, item, list) for (type *item = (list); item; item = item->next)
#define LINK(list, item) ((item)->next = (list), (list) = (item))
#define UNLINK(list, item) do { \
	__typeof__(item) *place = &(list); \
	while (*place != (item)) place = &(*place)->next; \
	*place = (item)->next; \
} while (0)

enum {
	MAX_DEVICES = 8,
	MAX_WR = 16384,
	MAX_SGE = 30,
	MAX_CQE = 1 << 22,
	MAX_INLINE = 1024,
	MAX_TABLE = 2048,
	MAX_FRAME = 1 << 17,
	MAX_SPECS = 10,
	KEY_LEN = 40,
	EFA_MAX_MESSAGE = 8928,
};

struct device {
	struct ibv_device ibv;
	char wire[IF_NAMESIZE];
	int index, socket, users, drop_file;
	bool link_up, cut, removed;
	uint64_t drops;
	struct context *contexts;
};

struct context {
	struct context *next;
	struct device *device;
	int event_pipe[2];
	struct qp *qps;
	struct wq *wqs;
	struct flow *flows;
	struct pd *pds;
	struct cq *cqs;
	bool devx;
	/* mlx4 numbers its work queues from ranges: the size of the next, and the one that is open. */
	unsigned next_range, range_left, next_wq_number;
	int children;
	struct verbs_context verbs;
};

struct pd { struct ibv_pd ibv; struct pd *next; struct mr *mrs; int users; };
struct mr { struct ibv_mr ibv; struct mr *next; unsigned access; };
struct channel { struct ibv_comp_channel ibv; int write_end; bool orphaned; };
struct ah { struct ibv_ah ibv; union ibv_gid gid; };

struct completion {
	struct ibv_wc wc;
	/* Polling it frees this ring's slots up to here. */
	struct ring *ring;
	uint64_t frees;
};

/* A completion queue's entries in memory, once a program has asked where they are. */
struct direct_cq { uint8_t *entries, *uar; uint32_t *record; unsigned count, stride, events; };

struct cq {
	struct ibv_cq ibv;
	struct cq *next;
	struct direct_cq direct;
	struct completion *entries;
	uint64_t produced, consumed;
	int users, unacknowledged;
	bool armed, overrun;
};

struct request {
	uint64_t id;
	unsigned flags, count, inline_len;
	struct ibv_sge sge[MAX_SGE];
	uint8_t *inline_data;
	enum ibv_wr_opcode opcode;
	uint32_t imm_data, rkey, remote_qpn, remote_qkey;
	uint64_t remote_addr;
	union ibv_gid gid;
	/* It fails with this, whatever else it says. */
	enum ibv_wc_status forced;
};

/* What a completion says about a message or a frame, besides its length. */
struct arrival {
	uint32_t src_qp, imm_data, hash, tag;
	unsigned wc_flags, hash_type, ip_version, l4_type, tci;
	bool is_write, is_frame, stripped, fragment, l3_good, l4_good;
};

/* Likewise a ring's requests. `taken` counts the entries that were read. */
struct direct_ring { uint8_t *start; uint32_t *record; uint8_t *doorbell; unsigned stride; uint16_t taken; void *owned; };

/* A send or receive queue. Requests from `freed` to `done` have completed, but still hold their slots. */
struct ring {
	struct request *requests;
	unsigned size, max_sge;
	uint64_t posted, done, freed;
	struct pd *pd;
	struct cq *cq;
	uint32_t number;
	bool sends, strips_vlan;
	struct direct_ring direct;
	/* The next request fails with this. */
	enum ibv_wc_status forced;
};

struct wq { struct ibv_wq ibv; struct wq *next; struct ring ring; int users; uint32_t record; };
struct table { struct ibv_rwq_ind_table ibv; struct wq **entries; unsigned size; int users; };

struct qp {
	struct ibv_qp ibv;
	struct qp *next;
	struct ring rq, sq;
	struct ibv_qp_cap cap;
	bool signal_all, devx;
	/* Its doorbells and its record, once a program has asked where they are. */
	void *page;
	int flows;
	/* What the transitions have set, and since when the oldest request has been retried. */
	struct ibv_qp_attr attr;
	uint64_t stalled_since;
	/* Only a hash QP has these. */
	struct table *table;
	uint8_t key[KEY_LEN];
	uint64_t hash_fields;
};

struct flow {
	struct ibv_flow ibv;
	struct flow *next;
	struct qp *qp;
	struct ibv_flow_attr attr;
	uint32_t tag;
	bool drops;
	struct ibv_flow_spec specs[MAX_SPECS];
};

/* Where a frame's headers are; an offset is 0 if it has no such header. */
struct headers {
	unsigned type, l3, l4, end, protocol, tci;
	bool tagged, fragment;
};

/* control.c */
extern struct model {
	bool mlx5, efa, other_vendor, no_device, no_net_raw, low_memlock, infiniband, no_steering, no_raw_qp;
	bool connectx5, no_devx, no_blueflame, no_cq_events, near_wrap, wide_cqes, has_direct_rings;
	int objects, next_status;
} model;
int lock(void);
void unlock(const int *);
/* Holds the lock until the end of the block. */
#define LOCKED const int held __attribute__((cleanup(unlock), unused)) = lock()
__attribute__((format(printf, 1, 2))) void complain(const char *format, ...);
uint32_t new_handle(void);
void tally(const char *name);
int refusal(const char *call, struct ibv_context *);
void *fail(int error);
void *make(size_t size);
void unmake(void *object);
void configure(void);
unsigned power_of_two(unsigned at_least);

/* device.c */
extern struct device devices[MAX_DEVICES];
extern int device_count;
struct context *context_of(struct ibv_context *);
struct ibv_context *open_context(struct ibv_device *);
union ibv_gid gid_of(struct device *);
unsigned packet_size(void);
bool is_valid_path(const struct ibv_ah_attr *);
void raise_event(struct context *, enum ibv_event_type, void *element);
void raise_port_event(struct device *, enum ibv_event_type);

/* sysfs.c */
void sysfs_add(struct device *);
void count_drops(struct device *, unsigned count);

/* memory.c */
bool is_mapped(void *start, size_t len);
bool may_access(struct pd *, const struct ibv_sge *, unsigned access);

/* completions.c */
int poll_cq(struct ibv_cq *, int, struct ibv_wc *);
int req_notify_cq(struct ibv_cq *, int);
void complete(struct ring *, enum ibv_wc_status, unsigned len, bool signalled, const struct arrival *);
void notify(struct cq *);
void forget_completions(struct ring *);

/* rings.c */
void ring_init(struct ring *, unsigned size, unsigned max_sge, struct ibv_pd *, struct ibv_cq *, uint32_t number, bool sends);
void ring_flush(struct ring *);
void ring_reset(struct ring *);
void ring_destroy(struct ring *);
int post_send(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
int post_recv(struct ibv_qp *, struct ibv_recv_wr *, struct ibv_recv_wr **);
int post_wq_recv(struct ibv_wq *, struct ibv_recv_wr *, struct ibv_recv_wr **);
bool ring_receive(struct device *, struct ring *, const uint8_t *frame, unsigned len, struct arrival);
enum ibv_wc_status scatter(struct ring *, const uint8_t *bytes, unsigned len);
enum ibv_wc_status gather(struct ring *, const struct request *, uint8_t *bytes, unsigned *len);
void run_sends(struct context *, struct qp *);

/* messages.c */
void run_messages(struct qp *);

/* direct.c */
uint64_t big_endian(const uint8_t *, unsigned len);
void ring_go_direct(struct ring *, void *start, unsigned count, unsigned stride, uint32_t *record, uint8_t *doorbell);
bool write_cqe(struct ring *, const struct request *, enum ibv_wc_status, unsigned len, const struct arrival *);
void take_receives(struct ring *);
void watch_direct_rings(struct context *);

/* efa.c */
void describe_efa(struct ibv_device_attr_ex *);
int grant_efa(struct ibv_qp_cap *);

/* queue_pairs.c */
struct ibv_qp *create_qp(const char *call, struct ibv_context *, struct ibv_qp_init_attr_ex *, bool srd);
struct ibv_qp *create_qp_ex(struct ibv_context *, struct ibv_qp_init_attr_ex *);
struct qp *make_devx_qp(struct pd *, struct cq *sent, struct cq *received);
void enter_state(struct qp *, enum ibv_qp_state);
void qp_to_error(struct qp *);
void destroy_qp(struct qp *);

/* work_queues.c */
struct ibv_wq *create_wq(struct ibv_context *, struct ibv_wq_init_attr *);
int modify_wq(struct ibv_wq *, struct ibv_wq_attr *);
int destroy_wq(struct ibv_wq *);
void wq_to_error(struct wq *);
struct ibv_rwq_ind_table *create_table(struct ibv_context *, struct ibv_rwq_ind_table_init_attr *);
int destroy_table(struct ibv_rwq_ind_table *);

/* flows.c */
struct ibv_flow *create_flow(struct ibv_qp *, struct ibv_flow_attr *);
int destroy_flow(struct ibv_flow *);
void steer(struct device *, const struct context *sender, const uint8_t *frame, unsigned len);

/* frames.c */
unsigned be16_at(const uint8_t *);
void put_be16(uint8_t *, unsigned);
struct headers parse(const uint8_t *frame, unsigned len);
void fill_checksums(uint8_t *frame, unsigned len);
void inspect_frame(const uint8_t *frame, unsigned len, struct arrival *);
uint32_t toeplitz(const uint8_t *key, const uint8_t *input, unsigned len);

/* wire.c */
int plug(struct device *);
void unplug(struct device *);
void wake_device_thread(void);
void catch_up(void);
void wire_send(struct device *, const uint8_t *frame, unsigned len);
