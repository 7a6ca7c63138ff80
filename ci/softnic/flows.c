/* Flows: which queue a frame goes to. */
#include "model.h"

#include <limits.h>

static size_t spec_size(enum ibv_flow_spec_type type)
{
	switch (type) {
	case IBV_FLOW_SPEC_ETH: return sizeof(struct ibv_flow_spec_eth);
	case IBV_FLOW_SPEC_IPV4: return sizeof(struct ibv_flow_spec_ipv4);
	case IBV_FLOW_SPEC_TCP:
	case IBV_FLOW_SPEC_UDP: return sizeof(struct ibv_flow_spec_tcp_udp);
	case IBV_FLOW_SPEC_IPV4_EXT: return model.mlx5 ? sizeof(struct ibv_flow_spec_ipv4_ext) : 0;
	case IBV_FLOW_SPEC_IPV6: return model.mlx5 ? sizeof(struct ibv_flow_spec_ipv6) : 0;
	case IBV_FLOW_SPEC_ACTION_TAG: return model.mlx5 ? sizeof(struct ibv_flow_spec_action_tag) : 0;
	case IBV_FLOW_SPEC_ACTION_DROP: return model.mlx5 ? sizeof(struct ibv_flow_spec_action_drop) : 0;
	default: return 0;
	}
}

struct ibv_flow *create_flow(struct ibv_qp *ibv, struct ibv_flow_attr *attr)
{
	struct flow rule = { .ibv.context = ibv->context, .qp = (struct qp *)ibv, .attr = *attr };
	const char *next = (char *)(attr + 1);
	LOCKED;

	catch_up();
	int error = refusal("ibv_create_flow", ibv->context) ?: model.no_net_raw ? EPERM : model.no_steering ? EOPNOTSUPP : 0;

	if (error || attr->comp_mask || attr->flags || attr->port != 1 || attr->num_of_specs > MAX_SPECS ||
	    attr->type > IBV_FLOW_ATTR_MC_DEFAULT || (attr->type != IBV_FLOW_ATTR_NORMAL && attr->num_of_specs))
		return fail(error ?: EINVAL);
	if (attr->priority > (model.mlx5 ? 15 : 0xfff))
		return fail(model.mlx5 ? ENOMEM : EINVAL);
	for (struct ibv_flow_spec *spec = rule.specs; spec < rule.specs + attr->num_of_specs; next += spec++->hdr.size) {
		memcpy(&spec->hdr, next, sizeof(spec->hdr));
		if (!spec->hdr.size || spec->hdr.size != spec_size(spec->hdr.type))
			return fail(EINVAL);
		memcpy(spec, next, spec->hdr.size);
		if (spec->hdr.type == IBV_FLOW_SPEC_ACTION_TAG && (rule.tag = spec->flow_tag.tag_id) >> 24)
			return fail(EINVAL);
		rule.drops |= spec->hdr.type == IBV_FLOW_SPEC_ACTION_DROP;
	}
	if (rule.drops && rule.tag)
		return fail(EINVAL);
	struct flow *flow = make(sizeof(*flow));

	*flow = rule;
	flow->qp->flows++;
	LINK(context_of(ibv->context)->flows, flow);
	return &flow->ibv;
}

int destroy_flow(struct ibv_flow *ibv)
{
	struct flow *flow = (struct flow *)ibv;
	LOCKED;

	catch_up();
	flow->qp->flows--;
	UNLINK(context_of(ibv->context)->flows, flow);
	unmake(flow);
	return 0;
}

static bool agrees(const void *bytes, const void *value, const void *mask, size_t len)
{
	for (size_t i = 0; i < len; i++)
		if ((((uint8_t *)bytes)[i] ^ ((uint8_t *)value)[i]) & ((uint8_t *)mask)[i])
			return false;
	return true;
}

#define FIELD(kind, name, bytes) agrees(bytes, &spec->kind.val.name, &spec->kind.mask.name, sizeof(spec->kind.val.name))

static bool spec_matches(const struct ibv_flow_spec *spec, const uint8_t *frame, const struct headers *at)
{
	const uint8_t *ip = frame + at->l3, protocol = at->protocol, no_ports[4] = { 0 };
	const uint8_t *ports = at->l4 && !at->fragment ? frame + at->l4 : no_ports;
	uint16_t type = htobe16(at->type), tci = htobe16(at->tci);
	bool ipv4 = at->l3 && at->type == 0x0800, ipv6 = at->l3 && at->type == 0x86dd;

	switch (spec->hdr.type) {
	case IBV_FLOW_SPEC_ETH:
		/* mlx4 silently ignores the source and the ether type. */
		return FIELD(eth, dst_mac, frame) && (!spec->eth.mask.vlan_tag || (at->tagged && FIELD(eth, vlan_tag, &tci))) &&
		       (!model.mlx5 || (FIELD(eth, src_mac, frame + 6) && FIELD(eth, ether_type, &type)));
	case IBV_FLOW_SPEC_ACTION_TAG:
	case IBV_FLOW_SPEC_ACTION_DROP:
		return true;
	case IBV_FLOW_SPEC_IPV4:
		return ipv4 && FIELD(ipv4, src_ip, ip + 12) && FIELD(ipv4, dst_ip, ip + 16);
	case IBV_FLOW_SPEC_IPV4_EXT:
		return ipv4 && FIELD(ipv4_ext, src_ip, ip + 12) && FIELD(ipv4_ext, dst_ip, ip + 16) && FIELD(ipv4_ext, proto, &protocol);
	case IBV_FLOW_SPEC_IPV6:
		return ipv6 && FIELD(ipv6, src_ip, ip + 8) && FIELD(ipv6, dst_ip, ip + 24) && FIELD(ipv6, next_hdr, &protocol);
	default:
		return at->l3 && protocol == (spec->hdr.type == IBV_FLOW_SPEC_TCP ? 6 : 17) &&
		       FIELD(tcp_udp, src_port, ports) && FIELD(tcp_udp, dst_port, ports + 2);
	}
}

/* The lowest rank wins; INT_MAX if the flow does not match. */
static int rank(const struct flow *flow, const uint8_t *frame, const struct headers *at)
{
	if (flow->attr.type == IBV_FLOW_ATTR_ALL_DEFAULT)
		return INT_MAX - 1;
	if (flow->attr.type == IBV_FLOW_ATTR_MC_DEFAULT)
		return frame[0] & 1 ? INT_MAX - 2 : INT_MAX;
	for (int i = 0; i < flow->attr.num_of_specs; i++)
		if (!spec_matches(&flow->specs[i], frame, at))
			return INT_MAX;
	/* mlx5 keeps rules that match only multicast in a later table, all with one priority. */
	const struct ibv_flow_spec_eth *eth = &flow->specs[0].eth;
	bool multicast_only = flow->attr.num_of_specs && eth->type == IBV_FLOW_SPEC_ETH && eth->val.dst_mac[0] & eth->mask.dst_mac[0] & 1;

	return model.mlx5 && multicast_only ? 16 : flow->attr.priority;
}

static struct wq *child_for(const struct qp *qp, const uint8_t *frame, const struct headers *at, struct arrival *arrival)
{
	bool ipv6 = at->type == 0x86dd;
	unsigned address_len = ipv6 ? 16 : 4, len = 0;
	unsigned addresses = at->l3 ? qp->hash_fields >> (ipv6 ? 2 : 0) : 0;
	unsigned ports = !at->l4 || at->fragment ? 0 : at->protocol == 6 ? qp->hash_fields >> 4 : at->protocol == 17 ? qp->hash_fields >> 6 : 0;
	uint8_t input[36];

	for (unsigned side = 0; side < 2; side++)
		if (addresses >> side & 1)
			memcpy(input + len, frame + at->l3 + (ipv6 ? 8 : 12) + side * address_len, address_len), len += address_len;
	for (unsigned side = 0; side < 2; side++)
		if (ports >> side & 1)
			memcpy(input + len, frame + at->l4 + 2 * side, 2), len += 2;
	arrival->hash = toeplitz(qp->key, input, len);
	arrival->hash_type = (addresses & 3 ? 1 << ipv6 : 0) << 2 | (ports & 3 ? 1 + (at->protocol == 17) : 0) << 6;
	return qp->table->entries[arrival->hash % qp->table->size];
}

static void deliver(struct device *device, const struct flow *flow, const uint8_t *frame, unsigned len, const struct headers *at)
{
	struct qp *qp = flow->qp;
	struct arrival arrival = { .tag = flow->tag };
	bool started = qp->ibv.state == IBV_QPS_RTR || qp->ibv.state == IBV_QPS_RTS || (qp->table && model.mlx5);
	struct wq *wq = qp->table ? child_for(qp, frame, at, &arrival) : NULL;

	if (!started || (wq && wq->ibv.state != IBV_WQS_RDY))
		count_drops(device, 1);
	else if (wq && !ring_receive(device, &wq->ring, frame, len, arrival))
		wq_to_error(wq);
	else if (!wq && !ring_receive(device, &qp->rq, frame, len, arrival))
		qp_to_error(qp);
}

/* Gives a frame to the best flow that matches, or the oldest of several, and a copy to each that is the same as that one.
 * A frame that the device sent is seen too, by the contexts other than its sender's. */
void steer(struct device *device, const struct context *sender, const uint8_t *frame, unsigned len)
{
	struct headers at = parse(frame, len);
	const struct flow *best = NULL;
	int best_rank = INT_MAX;

	EACH(struct context, context, device->contexts)
		EACH(struct flow, flow, context->flows)
			if (context != sender && len >= 14 && rank(flow, frame, &at) <= best_rank && rank(flow, frame, &at) < INT_MAX)
				best_rank = rank(best = flow, frame, &at);
	EACH(struct context, context, device->contexts)
		EACH(struct flow, flow, context->flows)
			if (best && !best->drops && context != sender && rank(flow, frame, &at) == best_rank && !memcmp(flow->specs, best->specs, sizeof(flow->specs)))
				deliver(device, flow, frame, len, &at);
}
