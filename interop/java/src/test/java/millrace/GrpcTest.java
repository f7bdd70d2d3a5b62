package millrace;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotNull;
import static org.junit.jupiter.api.Assertions.assertNull;

import io.cloudevents.CloudEvent;
import java.time.OffsetDateTime;
import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

class GrpcTest extends SdkTestBase {
  private static void assertHasNoLogin(String delivered) {
    assertFalse(delivered.contains(USER) || delivered.contains(PASSWORD), delivered);
  }

  @ParameterizedTest
  @EnumSource
  void aPublishAndABatchReachAStreamWithoutTheLogin(Kind kind) throws Exception {
    start();
    var messages = stream(kind);
    var producer = grpcProducer();
    assertEquals("0", producer.publish(kind.of(TOPIC, "één")).getRespCode());
    var batch = List.of(kind.of(TOPIC, "two"), kind.of(TOPIC, "three"));
    assertEquals("0", producer.publish(batch).getRespCode());
    broker.publish(TOPIC, List.of(event("four", ",\"datacontenttype\":\"text/plain\"")));
    for (var word : List.of("één", "two", "three", "four")) {
      var message = next(messages);
      assertEquals(word, kind.wordIn(message));
      assertHasNoLogin(message.toString());
    }
  }

  @ParameterizedTest
  @EnumSource
  void aRequestGetsTheReplyOfAListener(Kind kind) throws Exception {
    start();
    stream(kind, request -> Optional.of(kind.of(TOPIC, kind.wordIn(request) + "-pong")));
    var reply = grpcProducer().requestReply(kind.of(TOPIC, "ping"), TIMEOUT_MS);
    assertNotNull(reply);
    assertEquals("ping-pong", kind.wordIn(reply));
    assertHasNoLogin(reply.toString());
    Broker.eventually("the reply has acked the request", () -> broker.lag() == 0);
  }

  @ParameterizedTest
  @EnumSource
  void aWebhookGetsTheFormAndCanAskForARetry(Kind kind) throws Exception {
    start();
    var receiver = receiver(2);
    var consumer = grpcConsumer();
    assertEquals("0", consumer.subscribe(ITEMS, receiver.url()).getRespCode());
    assertEquals("0", grpcProducer().publish(kind.of(TOPIC, "hi")).getRespCode());
    for (var attempt : List.of("1", "2")) {
      var push = receiver.next();
      assertEquals("hi", kind.wordInPush(push));
      assertEquals(TOPIC, push.form().get("topic"));
      assertEquals(attempt, push.headers().getFirst("X-Em-Attempt"));
      assertHasNoLogin(push.body());
    }
    Broker.eventually("it is acked", () -> broker.lag() == 0);
    assertEquals("0", consumer.unsubscribe(ITEMS, receiver.url()).getRespCode());
    assertEquals(0, broker.metric("millrace_subscriptions"));
  }

  @Test
  void aWebhookIsNotSignedWithoutAKey() throws Exception {
    start();
    var receiver = receiver();
    assertEquals("0", grpcConsumer().subscribe(ITEMS, receiver.url()).getRespCode());
    broker.publish(TOPIC, List.of(event(1, "")));
    assertNull(receiver.next().headers().getFirst("X-Em-Signature"));
  }

  @Test
  void noValidEventEndsAStream() throws Exception {
    start();
    var messages = stream(Kind.CLOUD_EVENT);
    var times =
        List.of(
            List.of("2016-12-31T23:59:60Z", "2016-12-31T23:59:59Z"),
            List.of("2026-01-31t09:30:00.1234567891+01:00", "2026-01-31T09:30:00.123456789+01:00"),
            List.of("2026-01-31T23:30:00+23:00", "2026-01-31T00:30:00Z"));
    for (var time : times) {
      broker.publish(TOPIC, List.of(event(0, ",\"time\":\"" + time.get(0) + "\"")));
      assertEquals(OffsetDateTime.parse(time.get(1)), ((CloudEvent) next(messages)).getTime());
    }
    var oddities =
        new ArrayList<>(List.of(",\"seqnum\":\"\",\"uniqueid\":\"\"", ",\"n\":1,\"b\":true"));
    for (var uri : List.of("a:", "a:#f", "file://", "a://[v1.x]/", "a:/b\\u3000c", "a:/é")) {
      oddities.add(",\"source\":\"%s\",\"dataschema\":\"%s\"".formatted(uri, uri));
    }
    for (var members : oddities) {
      broker.publish(TOPIC, List.of(event("odd", members)));
      assertEquals("odd", Kind.CLOUD_EVENT.wordIn(next(messages)), members);
    }
  }
}
