/* Completion queues and their channels. */
#include "model.h"

#include <fcntl.h>

EXPORT struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	LOCKED;
	int ends[2], error = refusal("ibv_create_comp_channel", context);

	if (error || pipe2(ends, O_CLOEXEC))
		return fail(error ?: errno);
	struct channel *channel = make(sizeof(*channel));

	*channel = (struct channel){ { context, ends[0], 0 }, ends[1], false };
	return &channel->ibv;
}

EXPORT int ibv_destroy_comp_channel(struct ibv_comp_channel *ibv)
{
	LOCKED;
	if (((struct channel *)ibv)->orphaned) {
		close(((struct channel *)ibv)->write_end);
		unmake(ibv);
		return EBUSY;
	}
	if (ibv->refcnt)
		return EBUSY;
	close(ibv->fd);
	close(((struct channel *)ibv)->write_end);
	unmake(ibv);
	return 0;
}

EXPORT struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *user, struct ibv_comp_channel *channel, int vector)
{
	LOCKED;
	int error = refusal("ibv_create_cq", context);

	if (channel && model.no_cq_events)
		return fail(EOPNOTSUPP);
	if (error || size < 1 || size > MAX_CQE || vector)
		return fail(error ?: EINVAL);
	struct cq *cq = make(sizeof(*cq));

	/* Exactly as many as were asked for, where a device rounds up: too few must show. */
	cq->ibv = (struct ibv_cq){ .context = context, .channel = channel, .cq_context = user, .cqe = size, .handle = new_handle() };
	LINK(context_of(context)->cqs, cq);
	cq->entries = calloc(size, sizeof(*cq->entries));
	if (channel)
		channel->refcnt++;
	context_of(context)->children++;
	return &cq->ibv;
}

EXPORT int ibv_destroy_cq(struct ibv_cq *ibv)
{
	struct cq *cq = (struct cq *)ibv;
	LOCKED;

	/* The real call would wait for the acknowledgements for ever. */
	if (cq->users || cq->unacknowledged)
		return EBUSY;
	/* On a device that is gone this fails, and the library then never closes the channel. */
	bool gone = context_of(ibv->context)->device->removed;

	if (ibv->channel) {
		ibv->channel->refcnt--;
		((struct channel *)ibv->channel)->orphaned = gone;
	}
	context_of(ibv->context)->children--;
	UNLINK(context_of(ibv->context)->cqs, cq);
	free(cq->direct.entries);
	free(cq->direct.uar);
	free(cq->entries);
	unmake(cq);
	return gone ? EIO : 0;
}

void notify(struct cq *cq)
{
	if (cq->armed && cq->ibv.channel && write(((struct channel *)cq->ibv.channel)->write_end, &cq, sizeof(cq)) < 0)
		abort();
	cq->direct.events += cq->armed;
	cq->armed = false;
}

/* Returns false if the queue has overrun. */
static bool push_completion(struct ring *ring, const struct request *request, enum ibv_wc_status status, unsigned len, const struct arrival *arrival)
{
	struct cq *cq = ring->cq;
	enum ibv_wc_opcode opcode = ring->sends ? IBV_WC_SEND : arrival->is_write ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV;
	/* An error completion has no valid opcode or length. EFA has the number of an address handle for a LID. */
	struct ibv_wc wc = {
		.wr_id = request->id, .status = status, .qp_num = ring->number,
		.opcode = status ? (enum ibv_wc_opcode)0xdead : opcode, .byte_len = status ? 0xdeadbeef : len,
		.src_qp = arrival->src_qp, .imm_data = arrival->imm_data, .wc_flags = arrival->wc_flags, .slid = model.efa ? 0xffff : 0,
	};

	if (cq->produced - cq->consumed == (unsigned)cq->ibv.cqe)
		return false;
	cq->entries[cq->produced++ % cq->ibv.cqe] = (struct completion){ wc, ring, ring->done };
	return true;
}

/* Finishes the ring's oldest request. One that fails is reported even if it is not signalled. */
void complete(struct ring *ring, enum ibv_wc_status status, unsigned len, bool signalled, const struct arrival *arrival)
{
	struct request *request = &ring->requests[ring->done++ % ring->size];
	struct cq *cq = ring->cq;

	if ((!status && !signalled) || cq->overrun)
		return;
	cq->overrun = !(cq->direct.entries ? write_cqe : push_completion)(ring, request, status, len, arrival ?: &(struct arrival){ 0 });
	if (cq->overrun)
		raise_event(context_of(cq->ibv.context), IBV_EVENT_CQ_ERR, cq);
	else
		notify(cq);
}

/* Both providers discard a queue's completions when it is reset or destroyed. */
void forget_completions(struct ring *ring)
{
	struct cq *cq = ring->cq;
	if (!cq || cq->direct.entries)
		return;
	uint64_t kept = cq->consumed;

	for (uint64_t i = cq->consumed; i < cq->produced; i++)
		if (cq->entries[i % cq->ibv.cqe].ring != ring)
			cq->entries[kept++ % cq->ibv.cqe] = cq->entries[i % cq->ibv.cqe];
	cq->produced = kept;
}

int poll_cq(struct ibv_cq *ibv, int room, struct ibv_wc *out)
{
	struct cq *cq = (struct cq *)ibv;
	int count = 0;

	if (cq->direct.entries)
		return complain("a completion queue is polled both ways"), -1;
	/* An empty poll stays off the lock, or spinning workers would starve the device's thread. */
	if (__atomic_load_n(&cq->produced, __ATOMIC_RELAXED) == __atomic_load_n(&cq->consumed, __ATOMIC_RELAXED))
		return 0;
	LOCKED;
	for (; count < room && cq->consumed < cq->produced; count++) {
		struct completion *entry = &cq->entries[cq->consumed++ % ibv->cqe];

		out[count] = entry->wc;
		entry->ring->freed = entry->frees;
	}
	return count;
}

int req_notify_cq(struct ibv_cq *ibv, int solicited_only)
{
	LOCKED;
	((struct cq *)ibv)->armed = !solicited_only;
	return 0;
}

EXPORT int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **ibv, void **user)
{
	if (read(channel->fd, ibv, sizeof(*ibv)) != sizeof(*ibv))
		return -1;
	LOCKED;
	((struct cq *)*ibv)->unacknowledged++;
	*user = (*ibv)->cq_context;
	return 0;
}

EXPORT void ibv_ack_cq_events(struct ibv_cq *ibv, unsigned count)
{
	LOCKED;
	((struct cq *)ibv)->unacknowledged -= count;
}
