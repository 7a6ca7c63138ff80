/* A software ConnectX or EFA: a model of the kernel's uverbs device and of the card's rings.
 *
 * The system's libibverbs and its providers run unchanged above it. It shares nothing with the driver that it tests:
 * not its bindings, its parser or its hash. One lock guards everything.
 *
 * Sources: "core/" and "hw/" are in Linux's drivers/infiniband, and "providers/" is in rdma-core. */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <net/if.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Only for the numbers of states, statuses and masks, which the kernel's headers do not export. */
#include <infiniband/verbs.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#include "frames.h"

#define EXPORT __attribute__((visibility("default")))
#define LOAD(pointer) __atomic_load_n(pointer, __ATOMIC_ACQUIRE)
#define STORE(pointer, value) __atomic_store_n(pointer, value, __ATOMIC_RELEASE)
#define EXCHANGE(pointer, value) __atomic_exchange_n(pointer, value, __ATOMIC_SEQ_CST)
#define LENGTH(array) (sizeof(array) / sizeof(*(array)))
#define UNLINK(list, item) do { \
	__typeof__(item) *place = &(list); \
	while (*place != (item)) place = &(*place)->next; \
	*place = (item)->next; \
} while (0)

enum {
	MAX_DEVICES = 8,
	MAX_WR = 16384,
	MAX_SGE = 30,
	MAX_CQE = (1 << 22) - 1,
	MAX_TABLE = 2048,
	MAX_FRAME = 1 << 17,
	MAX_SPECS = 10,
	KEY_LEN = 40,
	EFA_MAX_MESSAGE = 8928,
	PAGE = 4096,
	/* A request is made of 16-byte units, and its size has six bits. */
	UNIT = 16,
	MAX_UNITS = 64,
	/* How many completions mlx5 gathers before it writes them. */
	MAX_SESSION = 64,
};

/* Each may use only those after it. */
enum kind { flow_kind, rewrite_kind, qp_kind, table_kind, wq_kind, umem_kind, ah_kind, mr_kind, cq_kind, uar_kind, pd_kind, KINDS };

/* The objects of one kind in a context, newest first. */
#define EACH(type, item, context) \
	for (struct type *item = (struct type *)(context)->objects[type##_kind]; item; item = (struct type *)item->object.next)
#define EACH_CONTEXT(item, device) for (struct context *item = (device)->contexts; item; item = item->next)
#define FIND(type, context, condition) ({ struct type *found = NULL; EACH(type, item, context) if (condition) { found = item; break; } found; })
#define BY_HANDLE(type, context, wanted) ({ uint64_t handle = (wanted); FIND(type, context, item->object.handle == handle); })
#define MAKE(type, context) ((struct type *)make(context, type##_kind, sizeof(struct type)))

struct object {
	struct object *next;
	struct context *context;
	enum kind kind;
	uint32_t handle;
	/* The objects that use it, and so keep it from being destroyed. */
	int users;
	/* What its events carry, and how many were raised. */
	uint64_t user_handle;
	unsigned events;
	void (*release)(struct object *);
};

/* What the kernel's interface on a port has asked to receive. */
struct interface_filter { bool is_fresh, promiscuous, all_multicast; unsigned count; uint8_t addresses[512][6]; };

struct device {
	char wire[IF_NAMESIZE], bond[IF_NAMESIZE];
	uint8_t mac[6];
	int index, socket, netlink, users, drop_file;
	bool link_up, cut, removed;
	uint64_t drops;
	/* How many frames its generator makes at a time, if it has one. What it sends is then read, and goes nowhere. */
	unsigned batch;
	struct context *contexts;
	struct interface_filter filter;
};

/* A descriptor that the program reads events from. */
struct event_file { struct event_file *next; int read_end, write_end, users; };

/* Memory of the device that the provider maps, at `offset` in the context's descriptor. */
struct region { uint8_t *start; uint64_t offset, size; };

struct context {
	struct context *next;
	struct device *device;
	/* The second is a duplicate, or -1. */
	int descriptor, duplicate;
	/* Until it has its file of events, the library is still opening it. */
	struct event_file *events;
	bool is_allocated, is_disassociated, devx;
	struct object *objects[KINDS];
	uint64_t next_offset;
	/* mlx4's doorbells, or mlx5's clock. */
	struct region pages;
	/* mlx4 numbers its work queues from ranges. */
	unsigned range_left, next_wq_number;
};

struct pd { struct object object; };
struct mr { struct object object; struct pd *pd; uint64_t start, len; uint32_t key, access; };
struct ah { struct object object; struct pd *pd; uint16_t number; union ibv_gid gid; };
struct umem { struct object object; uint8_t *start; size_t size; };
struct uar { struct object object; struct region page; uint16_t number; };

struct cq {
	struct object object;
	uint8_t *entries;
	unsigned count, stride;
	/* The count of entries consumed, and then the last request for an event. */
	uint32_t *record;
	uint64_t produced;
	struct uar *uar;
	struct event_file *channel;
	unsigned completion_events;
	bool armed, overrun, compresses;
	/* mlx5's entries that are not written yet. */
	uint8_t staged[MAX_SESSION][64];
	unsigned staged_count, flushes;
	/* The last byte of the first entry that is written and not yet published, and its place. */
	uint8_t withheld, *withheld_at;
	bool is_for_sends, corrupts_title;
	/* EFA's entries and doorbell, the entries written to each of its rings, and those consumed. */
	struct region memory;
	uint64_t produced_in[2];
	uint16_t consumed;
};

/* A piece that is inside its request has this key, and its address is an offset in `bytes`. */
enum { INLINE_KEY = 0x7fffffff };

struct request {
	/* Its place in the ring, or on EFA its own id, and how many entries it takes. */
	uint16_t id, entries;
	enum ibv_wr_opcode opcode;
	/* As the ring has it, for the completion. */
	uint8_t ring_opcode;
	/* `is_quiet`: of its errors, only the queue's first gets a completion. `is_multi_packet`: each piece is a frame. */
	bool is_signalled, is_quiet, is_multi_packet, fills_l3, fills_l4, inserts_vlan;
	uint16_t tci, mss;
	/* The address by which mlx4 decides whether to loop a frame back. */
	uint8_t loopback_mac[6];
	uint32_t imm_data, rkey, remote_qpn, remote_qkey;
	uint64_t remote_addr;
	union ibv_gid gid;
	/* It fails with this, whatever else it says. */
	enum ibv_wc_status forced;
	unsigned count;
	/* `begin_request` does not clear these. */
	struct ibv_sge pieces[MAX_UNITS];
	uint8_t bytes[MAX_UNITS * UNIT];
};

/* What a completion says about a message or a frame, besides its length. */
struct arrival {
	uint32_t src_qp, imm_data, hash, tag;
	unsigned hash_type, ip_version, l4_type, tci;
	bool has_grh, has_imm, is_write, is_frame, stripped, fragment, l3_good, l4_good;
};

/* A send or receive queue, in the program's memory or the device's. */
struct ring {
	uint8_t *start;
	unsigned count, stride;
	uint32_t *record;
	/* The oldest entry that has not completed, and for a send queue, how far the last doorbell allows. */
	uint16_t next, rung;
	struct pd *pd;
	struct cq *cq;
	uint32_t number, user_index;
	bool sends, strips_vlan, has_failed, is_rung;
	/* The next request fails with this, or the next send after so many. */
	enum ibv_wc_status forced;
	unsigned spared;
	/* The last byte of the next completion, but for its owner bit, if it is to be a wrong one. */
	uint8_t corruption;
	/* The requests that EFA has fetched, and completes in any order. */
	struct request *fetched;
	unsigned fetched_count, most_fetched;
};

struct wq { struct object object; struct ring ring; enum ibv_wq_state state; };
struct table { struct object object; struct wq **entries; unsigned size; };

struct qp {
	struct object object;
	struct pd *pd;
	enum ibv_qp_type type;
	enum ibv_qp_state state;
	uint32_t number;
	struct ring rq, sq;
	struct ib_uverbs_qp_cap cap;
	bool signal_all, devx;
	struct uar *uar;
	/* Only a DevX pair has these. */
	struct umem *umems[2];
	/* EFA's rings and doorbells. */
	struct region memory;
	/* What the transitions have set, and since when the oldest request has been retried. */
	struct ib_uverbs_modify_qp attr;
	uint64_t stalled_since;
	/* Only a hash QP has these. */
	struct table *table;
	uint8_t key[KEY_LEN];
	uint64_t hash_fields;
};

/* The value and the mask are laid out as the kernel's `ib_uverbs_flow_*_filter` of that type. */
struct spec { uint32_t type; uint8_t value[40], mask[40]; };

/* A flow action: it takes a tunnel off, or else has commands that set fields. */
struct rewrite { struct object object; bool decapsulates; unsigned count; uint8_t commands[16][8]; };

/* What the card reads of VXLAN or GRE. A field that a frame lacks is 0. */
struct tunnel {
	uint8_t vni[4], gre[8];
	bool is_bridged;
	/* What it carries, with zeros for an Ethernet header if it has none. */
	const uint8_t *frame;
	unsigned len;
	struct headers at;
};

struct flow {
	struct object object;
	struct qp *qp;
	unsigned type, priority, spec_count;
	uint32_t tag;
	bool drops;
	struct rewrite *decapsulation, *modification;
	struct spec specs[MAX_SPECS];
};

/* Where a frame's headers are; an offset is 0 if it has no such header. */
/* What differs between mlx4, mlx5 and EFA. The functions that return an int give 0 or an errno. */
struct family {
	unsigned pci_vendor, abi_version;
	/* The kernel's driver. Each reads and writes the provider's part of the current command. */
	int (*alloc_context)(struct context *);
	void (*query_device)(struct ib_uverbs_ex_query_device_resp *);
	int (*create_cq)(struct cq *, uint32_t *entries);
	int (*create_qp)(struct qp *);
	int (*create_hash_qp)(struct qp *);
	int (*create_wq)(struct wq *, unsigned requests, unsigned segments);
	/* The card. `peek_*` read the request that is next, if there is one, and leave it in its ring. */
	void (*watch_doorbells)(struct context *);
	bool (*peek_send)(struct qp *, struct request *);
	bool (*peek_receive)(struct ring *, struct request *);
	/* Returns false if the queue has overrun. */
	bool (*write_cqe)(struct ring *, const struct request *, enum ibv_wc_status, unsigned len, const struct arrival *);
};
extern const struct family mlx4_family, mlx5_family, efa_family;

/* control.c */
extern struct model {
	const struct family *family;
	bool mlx4, mlx5, efa, other_vendor, no_device, no_net_raw, low_memlock, infiniband, no_steering, no_raw_qp;
	bool connectx5, connectx6dx, vf, trusted_vf, switchdev, no_devx, no_blueflame, no_cq_events, narrow_cqes, near_wrap, reports;
	bool is_sysfs_current;
	/* `inline_mode`: the layers of headers that the vport needs in a request, if the e-switch has set that. */
	int objects, next_status, inline_mode;
} model;
int lock(void);
void unlock(const int *);
/* Holds the lock until the end of the block. */
#define LOCKED const int held __attribute__((cleanup(unlock), unused)) = lock()
__attribute__((format(printf, 1, 2))) void complain(const char *format, ...);
void tally(const char *name);
void tally_many(const char *name, unsigned count);
int refusal(const char *call, const struct context *);
void configure(void);
bool softnic_command(const char *);

/* syscalls.c */
void watch_descriptor(int descriptor);

/* uverbs.c */
int run_ioctl(struct context *, struct ib_uverbs_ioctl_hdr *);
bool has_attribute(unsigned id);
uint64_t number_attribute(unsigned id);
const void *bytes_attribute(unsigned id, size_t *len);
void *output_attribute(unsigned id, size_t *len);
void read_attribute(unsigned id, void *value, size_t size);
void write_attribute(unsigned id, const void *value, size_t size);
void set_handle_attribute(unsigned id, uint64_t handle);
#define READ(type, name, id) type name; read_attribute(id, &name, sizeof(name))
#define WRITE(id, type, ...) write_attribute(id, &(type){ __VA_ARGS__ }, sizeof(type))
/* The provider's own part of a command, and of its response. */
#define READ_UHW(type, name) READ(type, name, UVERBS_ATTR_UHW_IN)
#define WRITE_UHW(type, ...) WRITE(UVERBS_ATTR_UHW_OUT, type, __VA_ARGS__)

/* objects.c */
uint32_t new_handle(void);
void *make(struct context *, enum kind, size_t size);
void unmake(struct object *);
struct region map_region(struct context *, uint64_t offset, size_t size);
struct region new_region(struct context *, size_t size);
void free_region(struct context *, struct region);
unsigned power_of_two(unsigned at_least);

/* device.c */
extern struct device devices[MAX_DEVICES];
extern int device_count;
void add_device(const char *wire);
unsigned part_number(void);
bool is_vf(void);
bool has_multi_packet_send(void);
unsigned inline_mode(void);
union ibv_gid gid_of(const struct device *);
unsigned packet_size(void);
struct context *open_context(struct device *, int descriptor);
void close_context(struct context *);
void remove_device(struct device *);
int get_context(struct context *), query_device(struct context *), query_port(struct context *);
int query_gid(struct context *), query_gid_table(struct context *);

/* events.c */
struct event_file *event_file_of(int descriptor);
void close_event_file(int descriptor);
void put_event_file(struct event_file *);
int alloc_async_file(struct context *), create_comp_channel(struct context *);
void raise_event(struct object *, enum ibv_event_type);
void raise_port_event(struct device *, enum ibv_event_type);
void notify(struct cq *);
unsigned withdraw_events(struct event_file *, uint64_t user_handle);

/* sysfs.c */
void refresh_sysfs(void);
void count_drops(struct device *, unsigned count);

/* memory.c */
bool is_mapped(void *start, size_t len);
bool may_access(struct pd *, const struct ibv_sge *, unsigned access);
int alloc_pd(struct context *), reg_mr(struct context *), create_ah(struct context *);

/* completions.c */
int create_cq(struct context *);
void complete(struct ring *, const struct request *, enum ibv_wc_status, unsigned len, const struct arrival *);
bool has_room(struct cq *);
void start_arming(struct cq *);
void watch_arming(struct cq *, unsigned first_sequence);
uint8_t syndrome_of(enum ibv_wc_status);

/* rings.c */
uint64_t big_endian(const uint8_t *, unsigned len);
void put_big_endian(uint8_t *, unsigned len, uint64_t value);
void ring_attach(struct ring *, struct pd *, struct cq *, uint32_t number, bool sends);
void ring_detach(struct ring *);
void ring_reset(struct ring *);
void flush_receives(struct ring *);
void begin_request(struct request *, uint16_t id, unsigned entries);
void copy_request(const struct ring *, struct request *, unsigned units);
bool read_pieces(struct request *, unsigned first_unit, unsigned units);
bool read_rdma_opcode(struct request *, unsigned *unit);
unsigned posted_receives(const struct ring *);
bool peek_connectx_receive(struct ring *, struct request *);
enum ibv_wc_status scatter(struct ring *, const struct request *, const uint8_t *bytes, unsigned len);
enum ibv_wc_status gather(struct ring *, const struct request *, unsigned first, unsigned count, uint8_t *bytes, unsigned *len);

/* ethernet.c */
bool ring_receive(struct device *, struct ring *, const uint8_t *frame, unsigned len, struct arrival);
void run_sends(struct qp *);

/* messages.c */
void run_messages(struct qp *);

/* queue_pairs.c */
struct qp *make_qp(struct pd *, enum ibv_qp_type, struct cq *sent, struct cq *received);
void enter_state(struct qp *, enum ibv_qp_state);
void qp_to_error(struct qp *);
int create_qp(struct context *), modify_qp(struct context *), query_qp(struct context *);

/* work_queues.c */
void wq_to_error(struct wq *);
int create_wq(struct context *), modify_wq(struct context *), create_table(struct context *);

/* flows.c */
int create_flow(struct context *);
void steer(struct device *, const struct context *except, const uint8_t *frame, unsigned len);

/* tunnels.c */
struct tunnel tunnel_of(const uint8_t *frame, unsigned len, const struct headers *);

/* rewrites.c */
int create_modification(struct context *), create_reformat(struct context *);
void modify_headers(const struct rewrite *, uint8_t *frame, unsigned len);

/* mlx5.c, mlx5_rings.c */
int mlx5_query_context(struct context *), alloc_uar(struct context *);
struct uar *uar_numbered(struct context *, uint32_t number);
void mlx5_place_rings(struct qp *, uint8_t *receives, unsigned requests, unsigned stride, uint8_t *sends, unsigned blocks, uint32_t *record, uint32_t user_index);
void update_clock(struct context *);
uint64_t clock_ticks(void);
void mlx5_watch_doorbells(struct context *);
bool mlx5_peek_send(struct qp *, struct request *);
bool mlx5_write_cqe(struct ring *, const struct request *, enum ibv_wc_status, unsigned len, const struct arrival *);
void publish_staged(struct cq *);

/* devx.c */
int devx_general(struct context *), devx_reg_umem(struct context *), devx_create(struct context *);
int devx_modify(struct context *), devx_query(struct context *);

/* frames.c */
void inspect_frame(const uint8_t *frame, unsigned len, struct arrival *);

/* eswitch.c */
bool interface_has_address(struct device *, const uint8_t *mac);
void arrive(struct device *, const uint8_t *frame, unsigned len);

/* neighbour.c */
void inject(struct device *, unsigned len);
bool generate(struct device *);

/* wire.c */
int plug(struct device *);
void unplug(struct device *);
void wake_device_thread(void);
void pin_device_thread(int cpu);
void run_queues(struct context *);
void catch_up(void);
void publish_completions(void);
void wire_send(struct device *, const uint8_t *frame, unsigned len);
