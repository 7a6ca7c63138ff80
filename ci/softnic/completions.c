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

	if (error || size < 1 || size > MAX_CQE || vector)
		return fail(error ?: EINVAL);
	struct cq *cq = make(sizeof(*cq));

	/* Exactly as many as were asked for, where a device rounds up: too few must show. */
	cq->ibv = (struct ibv_cq){ .context = context, .channel = channel, .cq_context = user, .cqe = size };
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
	free(cq->entries);
	unmake(cq);
	return gone ? EIO : 0;
}

/* Finishes the ring's oldest request. One that fails is reported even if it is not signalled. */
void complete(struct ring *ring, enum ibv_wc_status status, unsigned len, bool signalled, const struct ibv_wc *extra)
{
	struct request *request = &ring->requests[ring->done++ % ring->size];
	struct cq *cq = ring->cq;
	bool good = status == IBV_WC_SUCCESS;

	if ((good && !signalled) || cq->overrun)
		return;
	if (cq->produced - cq->consumed == (unsigned)cq->ibv.cqe) {
		cq->overrun = true;
		raise_event(context_of(cq->ibv.context), IBV_EVENT_CQ_ERR, cq);
		return;
	}
	/* An error completion has no valid opcode or length. */
	struct ibv_wc wc = {
		.wr_id = request->id, .status = status, .qp_num = ring->number,
		.opcode = !good ? (enum ibv_wc_opcode)0xdead : ring->sends ? IBV_WC_SEND : IBV_WC_RECV,
		.byte_len = good ? len : 0xdeadbeef,
		.src_qp = extra ? extra->src_qp : 0, .imm_data = extra ? extra->imm_data : 0, .wc_flags = extra ? extra->wc_flags : 0,
	};

	cq->entries[cq->produced++ % cq->ibv.cqe] = (struct completion){ wc, ring, ring->done };
	if (cq->armed && cq->ibv.channel && write(((struct channel *)cq->ibv.channel)->write_end, &cq, sizeof(cq)) < 0)
		abort();
	cq->armed = false;
}

/* Both providers discard a queue's completions when it is reset or destroyed. */
void forget_completions(struct ring *ring)
{
	struct cq *cq = ring->cq;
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
