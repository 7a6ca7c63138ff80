/* Flows: which queue a frame goes to. */
#include "model.h"

#include <limits.h>
#include <rdma/mlx5-abi.h>

enum { DESTINATION = 0, SOURCE = 6, ETHER_TYPE = 12, VLAN_TAG = 14 };

/* mlx4 knows only these (`parse_flow_attr` in hw/mlx4/main.c), and mlx5 more (hw/mlx5/fs.c). */
static bool is_known(uint32_t type)
{
	bool on_mlx4 = type == IBV_FLOW_SPEC_ETH || type == IBV_FLOW_SPEC_IPV4 || type == IBV_FLOW_SPEC_TCP || type == IBV_FLOW_SPEC_UDP;

	if (model.mlx5 && type & IBV_FLOW_SPEC_INNER)
		return (type ^ IBV_FLOW_SPEC_INNER) < IBV_FLOW_SPEC_VXLAN_TUNNEL && is_known(type ^ IBV_FLOW_SPEC_INNER);
	return on_mlx4 || (model.mlx5 && (type == IBV_FLOW_SPEC_IPV6 || type == IBV_FLOW_SPEC_VXLAN_TUNNEL || type == IBV_FLOW_SPEC_GRE ||
					  type == IBV_FLOW_SPEC_ACTION_TAG || type == IBV_FLOW_SPEC_ACTION_DROP || type == IBV_FLOW_SPEC_ACTION_HANDLE));
}

/* A flow has at most one of each kind (`parse_flow_flow_action`). */
static bool add_rewrite(struct flow *rule, const uint8_t *body)
{
	uint32_t number;

	memcpy(&number, body, sizeof(number));
	struct rewrite *rewrite = BY_HANDLE(rewrite, rule->qp->object.context, number);
	struct rewrite **place = rewrite && rewrite->decapsulates ? &rule->decapsulation : &rule->modification;

	return rewrite && !*place && (*place = rewrite);
}

static void hold_rewrites(const struct flow *flow, int change)
{
	if (flow->decapsulation)
		flow->decapsulation->object.users += change;
	if (flow->modification)
		flow->modification->object.users += change;
}

/* A spec's value and its mask each take half of what follows its header (`kern_spec_to_ib_spec_filter`). */
static int read_specs(struct flow *rule, const uint8_t *next, const uint8_t *end, unsigned count)
{
	for (struct ib_uverbs_flow_spec_hdr header; count--; next += header.size) {
		if (end - next < (long)sizeof(header))
			return EINVAL;
		memcpy(&header, next, sizeof(header));
		struct spec *spec = &rule->specs[rule->spec_count];
		size_t half = (header.size - sizeof(header)) / 2;

		if (header.size > end - next || half > sizeof(spec->value) || !is_known(header.type))
			return EINVAL;
		if (header.type == IBV_FLOW_SPEC_ACTION_TAG) {
			memcpy(&rule->tag, next + sizeof(header), sizeof(rule->tag));
		} else if (header.type == IBV_FLOW_SPEC_ACTION_DROP) {
			rule->drops = true;
		} else if (header.type == IBV_FLOW_SPEC_ACTION_HANDLE) {
			if (!add_rewrite(rule, next + sizeof(header)))
				return EINVAL;
		} else {
			spec->type = header.type;
			memcpy(spec->value, next + sizeof(header), half);
			memcpy(spec->mask, next + sizeof(header) + half, half);
			rule->spec_count++;
		}
		/* mlx4 takes nothing of IPv4 but the addresses. */
		if (model.mlx4 && header.type == IBV_FLOW_SPEC_IPV4 && big_endian(spec->mask + 8, 4))
			return EOPNOTSUPP;
	}
	return rule->tag >> 24 || (rule->drops && rule->tag) ? EINVAL : 0;
}

/* The PF refuses an mlx4 VF a flow with no specs, or for a unicast address that is not registered for it
 * (`mlx4_QP_FLOW_STEERING_ATTACH_wrapper` and `validate_eth_header_mac` in Linux's mlx4/resource_tracker.c). */
static bool is_allowed_on_vf(struct device *device, const struct flow *rule)
{
	const struct spec *first = rule->specs;

	if (rule->type == IBV_FLOW_ATTR_ALL_DEFAULT || rule->type == IBV_FLOW_ATTR_MC_DEFAULT || !rule->spec_count)
		return false;
	return first->type != IBV_FLOW_SPEC_ETH || first->value[DESTINATION] & 1 || interface_has_address(device, first->value);
}

static void release_flow(struct object *object)
{
	((struct flow *)object)->qp->object.users--;
	hold_rewrites((struct flow *)object, -1);
}

/* `ib_uverbs_ex_create_flow` in core/uverbs_cmd.c. */
int create_flow(struct context *context)
{
	size_t len;
	const struct ib_uverbs_create_flow *asked = bytes_attribute(UVERBS_ATTR_CORE_IN, &len);
	const struct ib_uverbs_flow_attr *attr = &asked->flow_attr;
	struct flow rule = { .qp = BY_HANDLE(qp, context, asked->qp_handle), .type = attr->type, .priority = attr->priority };

	catch_up();
	if (model.no_net_raw || model.no_steering || model.efa)
		return model.no_net_raw ? EPERM : EOPNOTSUPP;
	if (!rule.qp || asked->comp_mask || attr->flags || attr->port != 1 || attr->num_of_specs > MAX_SPECS ||
	    attr->type > IBV_FLOW_ATTR_MC_DEFAULT || (attr->type != IBV_FLOW_ATTR_NORMAL && attr->num_of_specs))
		return EINVAL;
	/* `mlx5_ib_create_flow` says ENOMEM to a priority that it lacks. */
	if (attr->priority > (model.mlx5 ? 15 : 0xfff))
		return model.mlx5 ? ENOMEM : EINVAL;
	int error = read_specs(&rule, (const uint8_t *)(asked + 1), (const uint8_t *)asked + len, attr->num_of_specs);

	if (error || (model.mlx4 && is_vf() && !is_allowed_on_vf(context->device, &rule)))
		return error ?: EINVAL;
	struct flow *flow = MAKE(flow, context);

	rule.object = flow->object;
	rule.object.release = release_flow;
	*flow = rule;
	flow->qp->object.users++;
	hold_rewrites(flow, 1);
	WRITE(UVERBS_ATTR_CORE_OUT, struct ib_uverbs_create_flow_resp, 0, flow->object.handle);
	return 0;
}

/* Whether the `len` bytes at `offset` in a spec allow these. */
static bool agrees(const struct spec *spec, unsigned offset, const void *bytes, size_t len)
{
	for (size_t i = 0; i < len; i++)
		if ((((const uint8_t *)bytes)[i] ^ spec->value[offset + i]) & spec->mask[offset + i])
			return false;
	return true;
}

static bool spec_matches(const struct spec *spec, const uint8_t *frame, const struct headers *at)
{
	const uint8_t *ip = frame + at->l3, protocol = at->protocol, no_ports[4] = { 0 };
	const uint8_t *ports = at->l4 && !at->fragment ? frame + at->l4 : no_ports;
	uint16_t type = htobe16(at->type), tci = htobe16(at->tci);

	switch (spec->type & ~IBV_FLOW_SPEC_INNER) {
	case IBV_FLOW_SPEC_ETH:
		/* mlx4 silently ignores the source and the ether type. */
		return agrees(spec, DESTINATION, frame, 6) && (!be16_at(spec->mask + VLAN_TAG) || (at->tagged && agrees(spec, VLAN_TAG, &tci, 2))) &&
		       (!model.mlx5 || (agrees(spec, SOURCE, frame + 6, 6) && agrees(spec, ETHER_TYPE, &type, 2)));
	case IBV_FLOW_SPEC_IPV4:
		return at->l3 && at->type == 0x0800 && agrees(spec, 0, ip + 12, 8) && agrees(spec, 8, &protocol, 1) && agrees(spec, 9, ip + 1, 1);
	case IBV_FLOW_SPEC_IPV6:
		return at->l3 && at->type == 0x86dd && agrees(spec, 0, ip + 8, 32) && agrees(spec, 36, &protocol, 1) &&
		       agrees(spec, 37, &(uint8_t){ be16_at(ip) >> 4 }, 1);
	default:
		/* The spec has the destination port first. */
		return at->l3 && protocol == ((spec->type & ~IBV_FLOW_SPEC_INNER) == IBV_FLOW_SPEC_TCP ? 6 : 17) && agrees(spec, 0, ports + 2, 2) && agrees(spec, 2, ports, 2);
	}
}

static bool tunnel_spec_matches(const struct spec *spec, const uint8_t *frame, unsigned len, const struct headers *at)
{
	struct tunnel tunnel = tunnel_of(frame, len, at);

	if (spec->type == IBV_FLOW_SPEC_VXLAN_TUNNEL)
		return agrees(spec, 0, tunnel.vni, 4);
	if (spec->type == IBV_FLOW_SPEC_GRE)
		return at->l3 && at->protocol == 47 && agrees(spec, 0, tunnel.gre, 8);
	return spec_matches(spec, tunnel.frame, &tunnel.at);
}

/* The lowest rank wins; INT_MAX if the flow does not match. */
static int rank(const struct flow *flow, const uint8_t *frame, unsigned len, const struct headers *at)
{
	if (flow->type == IBV_FLOW_ATTR_ALL_DEFAULT)
		return INT_MAX - 1;
	if (flow->type == IBV_FLOW_ATTR_MC_DEFAULT)
		return frame[0] & 1 ? INT_MAX - 2 : INT_MAX;
	for (unsigned i = 0; i < flow->spec_count; i++)
		if (flow->specs[i].type >= IBV_FLOW_SPEC_VXLAN_TUNNEL ? !tunnel_spec_matches(&flow->specs[i], frame, len, at) : !spec_matches(&flow->specs[i], frame, at))
			return INT_MAX;
	/* mlx5 keeps rules that match only multicast in a later table, all with one priority (`flow_is_multicast_only`). */
	const struct spec *first = flow->specs;
	bool multicast_only = first->type == IBV_FLOW_SPEC_ETH && first->value[DESTINATION] & first->mask[DESTINATION] & 1;

	return model.mlx5 && multicast_only ? 16 : (int)flow->priority;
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
	bool started = qp->state == IBV_QPS_RTR || qp->state == IBV_QPS_RTS || (qp->table && model.mlx5);
	struct tunnel tunnel;
	struct headers rewritten_at;

	/* The card takes a tunnel off, then sets fields, and then hashes. */
	if (flow->decapsulation || flow->modification) {
		static uint8_t rewritten[MAX_FRAME];

		if (flow->decapsulation) {
			tunnel = tunnel_of(frame, len, at);
			if (!tunnel.is_bridged)
				return complain("a flow takes a tunnel off a frame that carries no Ethernet");
			frame = tunnel.frame, len = tunnel.len;
		}
		frame = memcpy(rewritten, frame, len);
		if (flow->modification)
			modify_headers(flow->modification, rewritten, len);
		rewritten_at = parse(frame, len), at = &rewritten_at;
	}
	bool hashes_inner = qp->hash_fields & MLX5_RX_HASH_INNER;

	if (hashes_inner)
		tunnel = tunnel_of(frame, len, at);
	struct wq *wq = !qp->table ? NULL : hashes_inner ? child_for(qp, tunnel.frame, &tunnel.at, &arrival) : child_for(qp, frame, at, &arrival);

	if (!started || (wq && wq->state != IBV_WQS_RDY))
		count_drops(device, 1);
	else if (wq && !ring_receive(device, &wq->ring, frame, len, arrival))
		wq_to_error(wq);
	else if (!wq && !ring_receive(device, &qp->rq, frame, len, arrival))
		qp_to_error(qp);
}

/* Gives a frame to the best flow that matches, or the oldest of several, and a copy to each that is the same as that one.
 * The flows of `except` do not see it. */
void steer(struct device *device, const struct context *except, const uint8_t *frame, unsigned len)
{
	struct headers at = parse(frame, len);
	const struct flow *best = NULL;
	int best_rank = INT_MAX - 1;

#define EACH_FLOW(flow) EACH_CONTEXT(context, device) if (context != except && !context->is_disassociated && len >= 14) EACH(flow, flow, context)
	EACH_FLOW(flow) {
		int its_rank = rank(flow, frame, len, &at);

		if (its_rank <= best_rank)
			best = flow, best_rank = its_rank;
	}
	if (!best || best->drops)
		return;
	EACH_FLOW(flow)
		if (!memcmp(flow->specs, best->specs, sizeof(flow->specs)) && !flow->drops && rank(flow, frame, len, &at) == best_rank)
			deliver(device, flow, frame, len, &at);
}
