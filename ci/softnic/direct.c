/* mlx5's rings in memory, for a program that drives them itself.
 *
 * The device's thread turns the requests that it finds there into those of a `struct ring`, and
 * completions back into entries. Every offset is written out here, and none comes from mlx5dv.h. */
#include "model.h"

#include <infiniband/mlx5dv.h>
#include <time.h>

enum {
	UNIT = 16, BLOCK = 64, PAGE = 4096, BLUEFLAME = 256, ARM_REGISTER = 0x20, L2_HEADER = 18, END_OF_LIST = 0x100,
	/* The device's counter has 41 bits, and ticks 156.25 million times a second. */
	CLOCK_BITS = 41, CLOCK_SHIFT = 23, CLOCK_MULTIPLIER = 53687091,
};

#define LOAD(pointer) __atomic_load_n(pointer, __ATOMIC_ACQUIRE)

uint64_t big_endian(const uint8_t *bytes, unsigned len)
{
	return len ? big_endian(bytes, len - 1) << 8 | bytes[len - 1] : 0;
}

static void put(uint8_t *bytes, unsigned len, uint64_t value)
{
	for (; len--; value >>= 8)
		bytes[len] = value;
}

static bool is_zero(const uint8_t *bytes, unsigned len)
{
	return !len || (!*bytes && is_zero(bytes + 1, len - 1));
}

static void *pages(size_t size)
{
	size = (size + PAGE - 1) / PAGE * PAGE;
	return memset(aligned_alloc(PAGE, size), 0, size);
}

static uint64_t nanoseconds(void)
{
	struct timespec time;

	clock_gettime(CLOCK_REALTIME, &time);
	return time.tv_sec * 1000000000ULL + time.tv_nsec;
}

static uint64_t ticks_at(uint64_t nanoseconds)
{
	return nanoseconds / 32 * 5 & ((1ULL << CLOCK_BITS) - 1);
}

EXPORT int mlx5dv_get_clock_info(struct ibv_context *context __attribute__((unused)), struct mlx5dv_clock_info *info)
{
	/* The kernel's last reading may be older or newer than a stamp. */
	uint64_t then = nanoseconds() / 16000000 * 16000000;

	*info = (struct mlx5dv_clock_info){ then, ticks_at(then), 0, CLOCK_MULTIPLIER, CLOCK_SHIFT, (1ULL << CLOCK_BITS) - 1 };
	return model.mlx5 ? 0 : EOPNOTSUPP;
}

/* Completion queues */

static void expose_cq(struct cq *cq, struct mlx5dv_cq *out)
{
	struct direct_cq *direct = &cq->direct;

	if (!direct->entries) {
		direct->count = power_of_two(cq->ibv.cqe + 1);
		direct->stride = model.wide_cqes ? 2 * BLOCK : BLOCK;
		direct->entries = pages(direct->count * direct->stride);
		direct->uar = pages(2 * PAGE);
		direct->record = (uint32_t *)(direct->uar + PAGE);
		for (unsigned i = 1; i <= direct->count; i++)
			direct->entries[i * direct->stride - 1] = 0xf0;
		/* As if it had been in use for a long time. */
		cq->produced = cq->consumed = model.near_wrap ? 0xffffff - 40 : 0;
		*direct->record = htobe32(cq->produced);
	}
	*out = (struct mlx5dv_cq){ direct->entries, direct->record, direct->count, direct->stride, direct->uar, cq->ibv.handle, 0 };
}

static uint8_t syndrome_of(enum ibv_wc_status status)
{
	switch (status) {
	case IBV_WC_LOC_LEN_ERR: return 0x01;
	case IBV_WC_LOC_PROT_ERR: return 0x04;
	case IBV_WC_WR_FLUSH_ERR: return 0x05;
	case IBV_WC_REM_INV_REQ_ERR: return 0x12;
	case IBV_WC_RETRY_EXC_ERR: return 0x15;
	case IBV_WC_RNR_RETRY_EXC_ERR: return 0x16;
	default: return 0x02;
	}
}

static void describe_frame(uint8_t *entry, const struct arrival *frame)
{
	put(entry + 12, 4, frame->hash);
	put(entry + 16, 4, (uint32_t)frame->hash_type << 24 | 0x5a5a5a);
	entry[28] = 1 | frame->l3_good << 1 | frame->l4_good << 2;
	entry[29] = frame->stripped | (frame->ip_version == 4) << 3 | (frame->ip_version == 6) << 2 | frame->l4_type << 4 | frame->fragment << 7;
	put(entry + 30, 2, frame->stripped ? frame->tci : 0);
	put(entry + 56, 4, 0x5a000000 | frame->tag);
}

/* Returns false if the queue has overrun. */
bool write_cqe(struct ring *ring, const struct request *request, enum ibv_wc_status status, unsigned len, const struct arrival *arrival)
{
	struct cq *cq = ring->cq;
	struct direct_cq *direct = &cq->direct;
	uint32_t released = be32toh(LOAD(direct->record)), waiting = (cq->produced - released) & 0xffffff;
	uint8_t *entry = direct->entries + (cq->produced % direct->count + 1) * direct->stride - BLOCK;
	unsigned opcode = status ? 14 - ring->sends : ring->sends ? 0 : 2;

	if (released >> 24 || waiting > direct->count)
		complain("a completion queue's record says %#x, and %#lx entries were written", released, cq->produced);
	if (waiting >= direct->count)
		return false;
	/* What a program must not rely on is not zero. */
	memset(entry, 0xff, BLOCK - 1);
	put(entry + 44, 4, status ? 0xdeadbeef : len);
	put(entry + 48, 8, ticks_at(nanoseconds()));
	put(entry + 56, 4, ring->number);
	put(entry + 60, 2, request->id);
	if (status)
		entry[55] = syndrome_of(status);
	else if (arrival && arrival->is_frame)
		describe_frame(entry, arrival);
	__atomic_store_n(entry + 63, opcode << 4 | !!(cq->produced++ & direct->count), __ATOMIC_RELEASE);
	return true;
}

/* An event is asked for in the record and at the doorbell, with the count of events so far and of entries consumed. */
static void watch_cq(struct cq *cq)
{
	struct direct_cq *direct = &cq->direct;
	uint64_t rung = be64toh(__atomic_exchange_n((uint64_t *)(direct->uar + ARM_REGISTER), 0, __ATOMIC_SEQ_CST));
	uint32_t request = rung >> 32, recorded = be32toh(LOAD(direct->record + 1));

	if (rung && ((uint32_t)rung != cq->ibv.handle || request & 0xcf000000 || ((recorded - request) & 0xffffff) > 0x7fffff))
		complain("a completion queue was armed with %#lx, and its record says %#x", rung, recorded);
	if (rung && request >> 28 == direct->events % 4) {
		cq->armed = true;
		if ((request ^ cq->produced) & 0xffffff)
			notify(cq);
	}
}

/* Rings of requests */

/* From now on `ring` takes its requests from `count` entries at `start`. */
void ring_go_direct(struct ring *ring, void *start, unsigned count, unsigned stride, uint32_t *record, uint8_t *doorbell)
{
	free(ring->requests);
	ring->requests = calloc(count, sizeof(struct request));
	ring->size = count;
	ring->direct = (struct direct_ring){ start, record, doorbell, stride, .owned = ring->direct.owned };
	model.has_direct_rings = true;
	wake_device_thread();
}

static void expose_ring(struct ring *ring, unsigned entries, unsigned stride, uint32_t *record, uint8_t *doorbell)
{
	/* The provider makes no ring smaller than a block. */
	unsigned count = power_of_two(entries * stride < BLOCK ? BLOCK / stride : entries);

	if (!ring->direct.start && entries)
		ring_go_direct(ring, ring->direct.owned = pages(count * stride), count, stride, record, doorbell);
}

static void expose_qp(struct qp *qp, struct mlx5dv_qp *out)
{
	uint8_t *page = qp->page = qp->page ?: pages(PAGE);
	uint32_t *record = (uint32_t *)(page + 2 * BLUEFLAME);
	unsigned stride = power_of_two(qp->cap.max_recv_sge) * UNIT;

	expose_ring(&qp->rq, qp->cap.max_recv_wr, stride, record, NULL);
	expose_ring(&qp->sq, qp->cap.max_send_wr * (3 + qp->cap.max_send_sge + 3) / 4, BLOCK, record + 1, page);
	*out = (struct mlx5dv_qp){ record, { qp->sq.direct.start, qp->sq.size, BLOCK }, { qp->rq.direct.start, qp->rq.size, stride }, { page, BLUEFLAME }, .comp_mask = 0 };
}

static void expose_wq(struct wq *wq, struct mlx5dv_rwq *out)
{
	unsigned stride = power_of_two(wq->ring.max_sge) * UNIT;

	expose_ring(&wq->ring, wq->ring.size, stride, &wq->record, NULL);
	*out = (struct mlx5dv_rwq){ wq->ring.direct.start, &wq->record, wq->ring.size, stride, 0 };
}

EXPORT int mlx5dv_init_obj(struct mlx5dv_obj *objects, uint64_t kinds)
{
	LOCKED;
	int error = refusal("mlx5dv_init_obj", NULL) ?: !model.mlx5 || kinds & (MLX5DV_OBJ_SRQ | MLX5DV_OBJ_DM | MLX5DV_OBJ_AH) ? EOPNOTSUPP : 0;

	if (error || (kinds & MLX5DV_OBJ_QP && objects->qp.out->comp_mask))
		return error ?: EINVAL;
	if (kinds & MLX5DV_OBJ_QP)
		expose_qp((struct qp *)objects->qp.in, objects->qp.out);
	if (kinds & MLX5DV_OBJ_CQ)
		expose_cq((struct cq *)objects->cq.in, objects->cq.out);
	if (kinds & MLX5DV_OBJ_RWQ)
		expose_wq((struct wq *)objects->rwq.in, objects->rwq.out);
	if (kinds & MLX5DV_OBJ_PD)
		*objects->pd.out = (struct mlx5dv_pd){ objects->pd.in->handle, 0 };
	return 0;
}

static struct ibv_sge data_segment(const uint8_t *unit)
{
	return (struct ibv_sge){ big_endian(unit + 8, 8), big_endian(unit, 4), big_endian(unit + 4, 4) };
}

/* How far the record is ahead of what was taken from the ring. */
static unsigned published(const struct ring *ring, unsigned unfinished)
{
	uint32_t record = be32toh(LOAD(ring->direct.record)), ahead = (uint16_t)(record - ring->direct.taken);

	if (record <= 0xffff && ahead + unfinished <= ring->size)
		return ahead;
	complain("the record of ring %#x says %#x, where %#x entries were taken and %u are unfinished", ring->number, record, ring->direct.taken, unfinished);
	return 0;
}

void take_receives(struct ring *ring)
{
	struct direct_ring *direct = &ring->direct;

	for (unsigned count = direct->start ? published(ring, ring->posted - ring->done) : 0; count; count--) {
		const uint8_t *units = direct->start + direct->taken % ring->size * direct->stride;
		struct request *request = &ring->requests[ring->posted++ % ring->size];

		request->id = direct->taken++;
		for (request->count = 0; request->count < direct->stride / UNIT && request->count < MAX_SGE; request->count++) {
			struct ibv_sge sge = data_segment(units + request->count * UNIT);

			if (!sge.length && sge.lkey == END_OF_LIST)
				break;
			if (!sge.length)
				complain("receive request %#lx of ring %#x has an empty segment that does not end it", request->id, ring->number);
			request->sge[request->count] = sge;
		}
	}
}

/* The Ethernet segment. Returns its units, or 0 if it is wrong. */
static unsigned take_ethernet(const uint8_t *segment, struct request *request)
{
	unsigned inlined = big_endian(segment + 12, 2), checksums = segment[4];

	if (!is_zero(segment, 4) || !is_zero(segment + 5, 7) || (checksums && checksums != 0xc0) || (inlined ? inlined != L2_HEADER : !model.connectx5))
		return 0;
	request->flags |= (checksums ? IBV_SEND_IP_CSUM : 0) | (inlined ? IBV_SEND_INLINE : 0);
	request->inline_data = request->inline_data ?: malloc(MAX_INLINE);
	memcpy(request->inline_data, segment + 14, request->inline_len = inlined);
	return inlined ? 2 : 1;
}

/* Returns its blocks. */
static unsigned take_send(struct qp *qp, unsigned available)
{
	struct ring *ring = &qp->sq;
	struct request *request = &ring->requests[ring->posted++ % ring->size];
	unsigned first = ring->direct.taken % ring->size * BLOCK;
	const uint8_t *control = ring->direct.start + first;
	unsigned units = control[7], blocks = (units + 3) / 4, next = 1;

	*request = (struct request){ .id = ring->direct.taken, .flags = control[11] ? IBV_SEND_SIGNALED : 0, .opcode = IBV_WR_SEND, .inline_data = request->inline_data };
	bool good = big_endian(control, 4) == (ring->direct.taken << 8 | 0x0au) && big_endian(control + 4, 3) == ring->number &&
		    is_zero(control + 8, 3) && !(control[11] & ~0x08) && is_zero(control + 12, 4) && units && units < 64 && blocks <= available;

	if (good && qp->ibv.qp_type == IBV_QPT_RAW_PACKET)
		good = (next += take_ethernet(control + UNIT, request)) > 1;
	if (!good || next > units || units - next > MAX_SGE) {
		complain("send request %#x of ring %#x is malformed", ring->direct.taken, ring->number);
		request->forced = IBV_WC_LOC_QP_OP_ERR;
		return available;
	}
	for (; next < units; next++)
		request->sge[request->count++] = data_segment(ring->direct.start + (first + next * UNIT) % (ring->size * BLOCK));
	return blocks;
}

/* The doorbell has the first 8 bytes of the last request. Nothing after that one is looked at. */
static void take_sends(struct qp *qp, uint8_t *doorbell)
{
	struct direct_ring *direct = &qp->sq.direct;
	uint64_t rung = __atomic_exchange_n((uint64_t *)doorbell, 0, __ATOMIC_SEQ_CST);
	uint16_t last = big_endian((uint8_t *)&rung + 1, 2);

	/* The register's twin may have had a later one. */
	if (!rung || (int16_t)(last - direct->taken) < 0)
		return;
	uint16_t oldest = qp->sq.done < qp->sq.posted ? qp->sq.requests[qp->sq.done % qp->sq.size].id : direct->taken;
	unsigned available = published(&qp->sq, (uint16_t)(direct->taken - oldest));

	if ((uint16_t)(last - direct->taken) >= available || memcmp(&rung, direct->start + last % qp->sq.size * BLOCK, sizeof(rung)))
		return complain("the doorbell of ring %#x names no request that was published", qp->sq.number);
	tally("doorbell");
	while ((int16_t)(last - direct->taken) >= 0) {
		unsigned blocks = take_send(qp, available);

		direct->taken += blocks;
		available -= blocks;
	}
}

void watch_direct_rings(struct context *context)
{
	EACH(struct qp, qp, context->qps) {
		bool in_error = qp->ibv.state == IBV_QPS_ERR;

		if (qp->sq.direct.start && (in_error || qp->ibv.state == IBV_QPS_RTS)) {
			take_sends(qp, qp->sq.direct.doorbell);
			take_sends(qp, qp->sq.direct.doorbell + BLUEFLAME);
		}
		if (qp->rq.direct.start && qp->ibv.qp_type == IBV_QPT_RAW_PACKET && qp->ibv.state < IBV_QPS_RTR && LOAD(qp->rq.direct.record))
			complain("ring %#x was given requests before RTR", qp->rq.number);
		if (in_error && (qp->sq.direct.start || qp->rq.direct.start))
			qp_to_error(qp);
	}
	EACH(struct cq, cq, context->cqs)
		if (cq->direct.entries)
			watch_cq(cq);
}
