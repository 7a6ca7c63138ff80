/* Posting requests, and carrying them out. As on a device, a buffer is touched only later. */
#include "model.h"

/* mlx5 copies this much of each frame into the request, and refuses a shorter one. */
enum { MLX5_INLINE_HEADER = 18 };

void ring_init(struct ring *ring, unsigned size, unsigned max_sge, struct ibv_pd *pd, struct ibv_cq *cq, uint32_t number, bool sends)
{
	*ring = (struct ring){
		.requests = calloc(size ?: 1, sizeof(struct request)), .size = size, .max_sge = max_sge,
		.pd = (struct pd *)pd, .cq = (struct cq *)cq, .number = number, .sends = sends,
	};
	if (cq)
		ring->cq->users++;
}

void ring_flush(struct ring *ring)
{
	if (!ring->sends)
		take_receives(ring);
	/* EFA is only known to flush when a queue pair is destroyed. */
	while (ring->done < ring->posted && !model.efa)
		complete(ring, IBV_WC_WR_FLUSH_ERR, 0, true, NULL);
}

void ring_reset(struct ring *ring)
{
	forget_completions(ring);
	if (model.efa && ring->freed < ring->posted)
		complain("EFA's provider loses track of its requests when it is reset with some outstanding");
	ring->posted = ring->done = ring->freed = ring->direct.taken = 0;
	/* The provider clears a record that is its own. */
	if (ring->direct.owned)
		*ring->direct.record = 0;
	for (int twin = 0; twin < 2 && ring->direct.doorbell; twin++)
		memset(ring->direct.doorbell + 256 * twin, 0, 8);
}

void ring_destroy(struct ring *ring)
{
	forget_completions(ring);
	if (ring->cq)
		ring->cq->users--;
	free(ring->direct.owned);
	for (unsigned i = 0; i < ring->size; i++)
		free(ring->requests[i].inline_data);
	free(ring->requests);
}

static int push(struct ring *ring, uint64_t id, const struct ibv_sge *sge, int count, unsigned flags)
{
	if (ring->direct.start)
		return complain("a ring is posted to both ways"), EINVAL;
	if (ring->posted - ring->freed == ring->size)
		return ENOMEM;
	if (count < 0 || (unsigned)count > ring->max_sge)
		return model.mlx5 && !ring->sends ? EINVAL : ENOMEM;
	struct request *request = &ring->requests[ring->posted++ % ring->size];

	request->id = id;
	request->flags = flags;
	request->count = count;
	memcpy(request->sge, sge, count * sizeof(*sge));
	return 0;
}

static int post_receives(struct ring *ring, bool in_error, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	int error = 0;

	tally("ibv_post_recv");
	while (wr && !(error = push(ring, wr->wr_id, wr->sg_list, wr->num_sge, 0)))
		wr = wr->next;
	if (error)
		*bad = wr;
	if (in_error)
		ring_flush(ring);
	return error;
}

int post_recv(struct ibv_qp *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	struct qp *qp = (struct qp *)ibv;
	LOCKED;

	if (qp->table || ibv->state == IBV_QPS_RESET)
		return *bad = wr, EINVAL;
	/* A sender may be waiting for these. */
	if (ibv->qp_type != IBV_QPT_RAW_PACKET)
		wake_device_thread();
	return post_receives(&qp->rq, ibv->state == IBV_QPS_ERR, wr, bad);
}

int post_wq_recv(struct ibv_wq *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	LOCKED;
	return post_receives(&((struct wq *)ibv)->ring, ibv->state == IBV_WQS_ERR, wr, bad);
}

static bool is_allowed(const struct qp *qp, const struct ibv_send_wr *wr)
{
	enum ibv_qp_type type = qp->ibv.qp_type;

	if (model.efa && (wr->send_flags & ~IBV_SEND_INLINE) != (qp->signal_all ? wr->send_flags & IBV_SEND_SIGNALED : IBV_SEND_SIGNALED))
		return false;
	if (type == IBV_QPT_RAW_PACKET)
		return wr->opcode == IBV_WR_SEND;
	if (wr->send_flags & IBV_SEND_IP_CSUM || (type != IBV_QPT_RC && wr->wr.ud.ah->pd != qp->ibv.pd))
		return false;
	if (wr->opcode == IBV_WR_RDMA_READ)
		return type == IBV_QPT_RC && !(wr->send_flags & IBV_SEND_INLINE);
	return wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM || (type == IBV_QPT_RC && wr->opcode <= IBV_WR_RDMA_WRITE_WITH_IMM);
}

static void note_destination(const struct qp *qp, const struct ibv_send_wr *wr, struct request *request)
{
	request->opcode = wr->opcode;
	request->imm_data = wr->imm_data;
	if (qp->ibv.qp_type == IBV_QPT_RC) {
		request->remote_addr = wr->wr.rdma.remote_addr;
		request->rkey = wr->wr.rdma.rkey;
	} else if (qp->ibv.qp_type != IBV_QPT_RAW_PACKET) {
		request->gid = ((struct ah *)wr->wr.ud.ah)->gid;
		request->remote_qpn = wr->wr.ud.remote_qpn;
		request->remote_qkey = wr->wr.ud.remote_qkey;
	}
}

static int push_send(struct qp *qp, const struct ibv_send_wr *wr)
{
	uint64_t len = 0;

	if (!is_allowed(qp, wr) || wr->num_sge < 1)
		return EINVAL;
	for (int i = 0; i < wr->num_sge; i++)
		len += wr->sg_list[i].length;
	if (model.mlx5 && qp->ibv.qp_type == IBV_QPT_RAW_PACKET && len < MLX5_INLINE_HEADER)
		return EINVAL;
	if (wr->send_flags & IBV_SEND_INLINE && len > qp->cap.max_inline_data)
		return ENOMEM;
	int error = push(&qp->sq, wr->wr_id, wr->sg_list, wr->num_sge, wr->send_flags);

	if (error)
		return error;
	struct request *request = &qp->sq.requests[(qp->sq.posted - 1) % qp->sq.size];

	note_destination(qp, wr, request);
	if (wr->send_flags & IBV_SEND_SIGNALED)
		tally("signalled send");
	if (!(wr->send_flags & IBV_SEND_INLINE))
		return 0;
	request->inline_data = request->inline_data ?: malloc(MAX_INLINE);
	request->inline_len = request->count = 0;
	for (int i = 0; i < wr->num_sge; request->inline_len += wr->sg_list[i++].length)
		memcpy(request->inline_data + request->inline_len, (void *)wr->sg_list[i].addr, wr->sg_list[i].length);
	return 0;
}

int post_send(struct ibv_qp *ibv, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	struct qp *qp = (struct qp *)ibv;
	LOCKED;
	int error = qp->table || (ibv->state != IBV_QPS_RTS && (model.efa || ibv->state != IBV_QPS_ERR)) ? EINVAL : 0;

	tally("ibv_post_send");
	while (!error && wr && !(error = push_send(qp, wr)))
		wr = wr->next;
	if (error)
		*bad = wr;
	if (ibv->state == IBV_QPS_ERR)
		ring_flush(&qp->sq);
	wake_device_thread();
	return error;
}

/* Copies into the buffers of the ring's oldest request. */
enum ibv_wc_status scatter(struct ring *ring, const uint8_t *frame, unsigned len)
{
	struct request *request = &ring->requests[ring->done % ring->size];
	enum ibv_wc_status status = __atomic_exchange_n(&ring->forced, 0, __ATOMIC_RELAXED);
	unsigned done = 0;

	for (struct ibv_sge *sge = request->sge; sge < request->sge + request->count && done < len && !status; sge++) {
		unsigned piece = len - done < sge->length ? len - done : sge->length;

		if (may_access(ring->pd, sge, IBV_ACCESS_LOCAL_WRITE))
			memcpy((void *)sge->addr, frame + done, piece);
		else
			status = IBV_WC_LOC_PROT_ERR;
		done += piece;
	}
	return !status && done < len ? IBV_WC_LOC_LEN_ERR : status;
}

/* Returns false if the ring must now go into error. */
bool ring_receive(struct device *device, struct ring *ring, const uint8_t *frame, unsigned len, struct arrival arrival)
{
	static uint8_t untagged[MAX_FRAME];

	take_receives(ring);
	if (ring->done == ring->posted) {
		count_drops(device, 1);
		return true;
	}
	if (ring->direct.start)
		inspect_frame(frame, len, &arrival);
	if ((arrival.stripped = ring->strips_vlan && len >= 18 && be16_at(frame + 12) == 0x8100)) {
		memcpy(untagged + 12, frame + 16, (len -= 4) - 12);
		frame = memcpy(untagged, frame, 12);
	}
	enum ibv_wc_status status = scatter(ring, frame, len);

	complete(ring, status, len, true, &arrival);
	return !status;
}

enum ibv_wc_status gather(struct ring *ring, const struct request *request, uint8_t *frame, unsigned *len)
{
	if (request->forced || ring->forced)
		return request->forced ?: __atomic_exchange_n(&ring->forced, 0, __ATOMIC_RELAXED);
	if (request->flags & IBV_SEND_INLINE)
		memcpy(frame, request->inline_data, *len = request->inline_len);
	for (const struct ibv_sge *sge = request->sge; sge < request->sge + request->count; *len += sge++->length) {
		/* To the hardware, a length of 0 means 2 GiB. */
		if (!sge->length || sge->length > MAX_FRAME - *len)
			return IBV_WC_LOC_LEN_ERR;
		if (!may_access(ring->pd, sge, 0))
			return IBV_WC_LOC_PROT_ERR;
		memcpy(frame + *len, (void *)sge->addr, sge->length);
	}
	return IBV_WC_SUCCESS;
}

void run_sends(struct context *context, struct qp *qp)
{
	static uint8_t frame[MAX_FRAME];

	while (qp->ibv.state == IBV_QPS_RTS && qp->sq.done < qp->sq.posted) {
		struct request *request = &qp->sq.requests[qp->sq.done % qp->sq.size];
		unsigned len = 0;
		enum ibv_wc_status status = gather(&qp->sq, request, frame, &len);

		if (!status) {
			if (request->flags & IBV_SEND_IP_CSUM)
				fill_checksums(frame, len);
			wire_send(context->device, frame, len);
			steer(context->device, context, frame, len);
		}
		complete(&qp->sq, status, len, qp->signal_all || request->flags & IBV_SEND_SIGNALED, NULL);
		if (status)
			qp_to_error(qp);
	}
}
